//! Host memory for what arrives.

use parking_lot::Mutex;
use rankwise_core::{Buffer, BufferMut, Device, Error, Loan, LoanMut, Result};

/// Smaller blocks are the allocator's business.
const SMALLEST_KEPT: usize = 128 << 10;
/// The bytes that the process keeps for later messages.
const MOST_KEPT: usize = 256 << 20;

/// Fresh pages cost more than the transfer that fills them, so freed blocks wait here, the newest last.
static KEPT: Mutex<Vec<Vec<u128>>> = Mutex::new(Vec::new());

/// Bytes that are aligned for any element type.
pub(crate) struct Block {
    words: Vec<u128>,
    len: usize,
}

impl Block {
    /// `len` bytes of no particular value.
    pub(crate) fn new(len: usize) -> Result<Block> {
        let words = len.div_ceil(16);
        let reused = (len >= SMALLEST_KEPT).then(|| {
            let mut kept = KEPT.lock();
            kept.iter()
                .rposition(|block| (words..=words + words / 2).contains(&block.len()))
                .map(|at| kept.remove(at))
        });
        let words = reused.flatten().map_or_else(|| bytemuck::try_zeroed_vec(words), Ok);
        Ok(Block {
            words: words.map_err(|()| {
                Error::Backend(format!("out of memory: cannot allocate {len} bytes for a message"))
            })?,
            len,
        })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if (SMALLEST_KEPT..=MOST_KEPT).contains(&(self.words.len() * 16)) {
            let mut kept = KEPT.lock();
            kept.push(std::mem::take(&mut self.words));
            while kept.iter().map(|block| block.len() * 16).sum::<usize>() > MOST_KEPT {
                kept.remove(0);
            }
        }
    }
}

impl Buffer for Block {
    type Elem = u8;

    fn lend<'a>(&'a self, _: Option<&'a dyn Device>) -> Loan<'a, u8> {
        self.bytes().into()
    }
}

impl BufferMut for Block {
    fn lend_mut<'a>(&'a mut self, _: Option<&'a dyn Device>) -> LoanMut<'a, u8> {
        self.bytes_mut().into()
    }
}
