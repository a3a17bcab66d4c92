//! The memory that a host's ranks share.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_core::{Error, Memory, Result, Span};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::FreeRuns;

/// A huge page. Regions are multiples of it.
const GRAIN: usize = 2 << 20;
/// The address space that all regions may take together.
const ADDRESS_SPACE: u64 = 1 << 45;

pub(crate) struct Arena {
    file: OwnedFd,
    whole: Span,
    /// This rank's region, as offsets.
    own: std::ops::Range<usize>,
    free: Mutex<FreeRuns>,
}

fn installed_memory() -> u64 {
    let system = rustix::system::sysinfo();
    (system.totalram as u64 + system.totalswap as u64) * u64::from(system.mem_unit)
}

/// What the kernel could hand out now without killing a process.
fn available_memory() -> Option<usize> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |name: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<usize>().ok())
    };
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) << 10)
}

fn lack(bytes: usize, why: impl std::fmt::Display) -> Error {
    Error::Backend(format!("out of memory: cannot allocate {bytes} bytes of shared memory: {why}"))
}

impl Arena {
    /// The file for `regions` ranks. Each may use all memory, and a page costs nothing until it does.
    pub(crate) fn create(regions: usize) -> io::Result<OwnedFd> {
        let limit =
            |resource, share: u64| getrlimit(resource).current.map_or(u64::MAX, |limit| limit / share);
        let total = ADDRESS_SPACE.min(limit(Resource::As, 2)).min(limit(Resource::Fsize, 1));
        let region = installed_memory().min(total / regions as u64) / GRAIN as u64 * GRAIN as u64;
        let file = rustix::fs::memfd_create("rankwise", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, region * regions as u64)?;
        // Were the file to shrink, reading it would raise SIGBUS.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps `file`, with region `own` of `regions` writable.
    pub(crate) fn map(file: OwnedFd, own: usize, regions: usize) -> io::Result<Arc<Arena>> {
        let len = rustix::fs::fstat(&file)?.st_size as usize;
        let region = len / regions / GRAIN * GRAIN;
        let (read, private, shared) = (
            ProtFlags::READ,
            MapFlags::PRIVATE | MapFlags::NORESERVE,
            MapFlags::SHARED | MapFlags::NORESERVE,
        );
        // SAFETY: the reservation, at an address of the kernel's choice, aliases nothing. The file replaces the
        // part of it that is aligned for huge pages, and the rest is given back.
        let base = unsafe {
            let room =
                rustix::mm::mmap_anonymous(std::ptr::null_mut(), len + GRAIN, ProtFlags::empty(), private)?;
            let before = room.cast::<u8>().align_offset(GRAIN);
            let base =
                rustix::mm::mmap(room.byte_add(before), len, read, shared | MapFlags::FIXED, &file, 0)?;
            (before > 0).then(|| rustix::mm::munmap(room, before));
            rustix::mm::munmap(base.byte_add(len), GRAIN - before).map(|()| base)?
        };
        let (whole, own) =
            (Span { ptr: base.cast(), len, memory: Memory::Host }, own * region..(own + 1) * region);
        let arena = Arena { file, whole, free: Mutex::new(FreeRuns::new(own.start, region)), own };
        // SAFETY: both ranges are inside the mapping, which nothing uses yet.
        unsafe {
            rustix::mm::mprotect(
                whole.slice(arena.own.clone()).ptr.cast(),
                region,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )?;
            // A core dump would otherwise fill every hole.
            rustix::mm::madvise(base, len, Advice::LinuxDontDump)?;
        }
        Ok(Arc::new(arena))
    }

    /// Where `span` is in the arena, if it lies in this rank's region.
    #[inline]
    pub(crate) fn offset_of(&self, span: Span) -> Option<usize> {
        let offset = span.ptr.addr().wrapping_sub(self.whole.ptr.addr());
        (self.own.contains(&offset) && span.len <= self.own.end - offset).then_some(offset)
    }

    /// The address of `len` bytes at an offset that a peer has given, which is readable whatever it is.
    #[inline]
    pub(crate) fn at(&self, offset: u64, len: usize) -> Result<*const u8> {
        match offset.checked_add(len as u64) {
            Some(end) if end <= self.whole.len as u64 => Ok(self.whole.ptr.wrapping_add(offset as usize)),
            _ => Err(Error::Backend("a peer has posted an address outside the shared memory".into())),
        }
    }

    /// Zeroed pages of this rank's region, all [committed](Pages::commit).
    pub(crate) fn alloc(self: &Arc<Self>, bytes: usize) -> Result<Pages> {
        if let Some(available) =
            (bytes >= 8 * GRAIN).then(available_memory).flatten().filter(|&available| available < bytes)
        {
            return Err(lack(bytes, format_args!("the host has {available} to spare")));
        }
        let pages = self.reserve(bytes)?;
        self.make_huge(pages.offset..pages.offset + pages.len / GRAIN * GRAIN);
        pages.commit(0..pages.len).map(|()| pages)
    }

    /// Zeroed pages of this rank's region, which cost nothing yet.
    pub(crate) fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Pages> {
        let len = bytes.clamp(1, usize::MAX / 2).next_multiple_of(rustix::param::page_size());
        let offset = self.free.lock().take(len, if len >= GRAIN { GRAIN } else { 1 });
        let offset = offset.ok_or_else(|| lack(bytes, "this rank's share is used up"))?;
        Ok(Pages { arena: self.clone(), offset, len })
    }

    /// Asks for huge pages, which shared memory seldom gets by itself. Small ones are slower, and no less right.
    fn make_huge(&self, range: std::ops::Range<usize>) {
        const MADV_COLLAPSE: i32 = 25;
        // The kernel collapses only what has a page already.
        let seeded = range
            .clone()
            .step_by(GRAIN)
            .all(|offset| rustix::io::pwrite(&self.file, &[0], offset as u64).is_ok());
        if seeded && !range.is_empty() {
            // SAFETY: the range is this rank's own, and keeps its contents.
            unsafe { libc::madvise(self.whole.slice(range.clone()).ptr.cast(), range.len(), MADV_COLLAPSE) };
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: all that points into the mapping holds the arena.
        let _ = unsafe { rustix::mm::munmap(self.whole.ptr.cast(), self.whole.len) };
    }
}

/// A part of this rank's region.
pub(crate) struct Pages {
    arena: Arc<Arena>,
    pub(crate) offset: usize,
    len: usize,
}

impl Pages {
    /// Takes the bytes `range` from the system now, so that a lack of memory is an error here and no signal later.
    pub(crate) fn commit(&self, range: std::ops::Range<usize>) -> Result<()> {
        let (start, len) = ((self.offset + range.start) as u64, range.len() as u64);
        rustix::io::retry_on_intr(|| fallocate(&self.arena.file, FallocateFlags::empty(), start, len))
            .map_err(|error| lack(range.len(), error))
    }

    /// Leaves the data to the peers that still read it. It goes with the file, once they have.
    pub(crate) fn abandon(mut self) {
        self.len = 0;
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        self.arena.whole.slice(self.offset..self.offset + self.len)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let (offset, len) = (self.offset, self.len);
        // The hole gives the memory back, and reads as zeros. Pages that keep their data are not used again.
        if len == 0
            || fallocate(
                &self.arena.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                offset as u64,
                len as u64,
            )
            .is_err()
        {
            return;
        }
        self.arena.free.lock().give(offset, len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_join_up_and_come_back_zeroed() {
        let arena = Arena::map(Arena::create(2).unwrap(), 1, 2).unwrap();
        let pages: Vec<_> = (0..3).map(|_| arena.alloc(5000).unwrap()).collect();
        // SAFETY: the pages are ours.
        pages.iter().for_each(|pages| unsafe { pages.span().ptr.write(7) });
        drop(pages);
        assert_eq!(*arena.free.lock(), FreeRuns::new(arena.own.start, arena.own.len()));
        // SAFETY: as above.
        assert_eq!(unsafe { arena.alloc(1).unwrap().span().ptr.read() }, 0);
    }

    #[test]
    fn too_much_memory_and_stray_offsets_are_errors() {
        let arena = Arena::map(Arena::create(1).unwrap(), 0, 1).unwrap();
        assert!(arena.alloc(usize::MAX).err().unwrap().to_string().contains("out of memory"));
        assert!(arena.at(arena.whole.len as u64 - 1, 2).is_err() && arena.at(u64::MAX, 2).is_err());
    }
}
