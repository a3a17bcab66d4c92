//! Devices, their memory and their streams.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

pub(crate) const DEVICES: i32 = 10;

thread_local! {
    pub(crate) static CURRENT: Cell<Option<i32>> = const { Cell::new(None) };
}

pub(crate) fn current() -> i32 {
    CURRENT.get().expect("the thread has no current device")
}

/// Its device, its length and its memory.
type Allocation = (i32, usize, Vec<u64>);

static MEMORY: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

pub(crate) fn allocate(bytes: usize) -> usize {
    // Aligned as a device's memory is, and at its start no more zeroed.
    let mut memory = vec![0u64; bytes.div_ceil(8) + 64];
    memory.iter_mut().take(1 << 16).for_each(|word| *word = 0xdead_beef_dead_beef);
    let address = memory.as_mut_ptr().expose_provenance().next_multiple_of(512);
    MEMORY.lock().insert(address, (current(), bytes, memory));
    address
}

pub(crate) fn free(address: usize) {
    MEMORY.lock().remove(&address).expect("memory was freed that is not allocated");
}

pub(crate) fn length(address: usize) -> usize {
    MEMORY.lock()[&address].1
}

/// The device that has all of these bytes, if one has.
pub(crate) fn owner(address: usize, bytes: usize) -> Option<i32> {
    let memory = MEMORY.lock();
    let (start, (device, len, _)) = memory.range(..=address).next_back()?;
    (address + bytes <= start + len).then_some(*device)
}

pub(crate) type Work = Arc<dyn Fn() + Send + Sync>;

pub(crate) struct Stream {
    pub(crate) device: i32,
    queue: mpsc::Sender<Work>,
    pub(crate) captured: Mutex<Option<Vec<Work>>>,
}

impl Stream {
    pub(crate) fn new() -> Stream {
        let (queue, work) = mpsc::channel::<Work>();
        std::thread::spawn(move || {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work.iter().for_each(|work| work())))
                .is_err()
            {
                std::process::abort();
            }
        });
        Stream { device: current(), queue, captured: Mutex::new(None) }
    }

    pub(crate) fn push(&self, work: impl Fn() + Send + Sync + 'static) {
        assert_eq!(self.device, current(), "a stream was used while another device was current");
        match &mut *self.captured.lock() {
            Some(graph) => graph.push(Arc::new(work)),
            None => self.queue.send(Arc::new(work)).expect("the stream's thread lives"),
        }
    }

    pub(crate) fn synchronize(&self) {
        assert!(self.captured.lock().is_none(), "a stream was waited for during a capture");
        let (reached, wait) = mpsc::channel();
        self.queue.send(Arc::new(move || _ = reached.send(()))).expect("the stream's thread lives");
        wait.recv().expect("the stream's thread lives");
    }
}
