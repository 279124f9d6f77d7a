//! Emulated shared memory, which tracks the state of each byte.

use std::ops::Range;

use super::fault;

/// One of the three states below, or else the thread whose store has had no proxy fence yet.
#[derive(Clone, Copy, PartialEq)]
struct Byte(u16);

impl Byte {
    const UNWRITTEN: Self = Self(u16::MAX);
    const IN_FLIGHT: Self = Self(u16::MAX - 1);
    const READY: Self = Self(u16::MAX - 2);
}

/// Sixteen bytes on their way to shared memory.
pub struct Transfer {
    to: u32,
    data: [u8; 16],
}

pub struct SharedMemory {
    data: Vec<u8>,
    state: Vec<Byte>,
    /// For each thread, its stores since its last proxy fence.
    unfenced: Vec<Vec<Range<usize>>>,
    /// The proxy fences so far, by which these two tell the time.
    fences: u32,
    /// For each 16 bytes, the first fence that follows their last ordinary load.
    loaded: Vec<u32>,
    /// Each thread's last fence.
    fenced: Vec<u32>,
}

impl SharedMemory {
    pub fn new(bytes: u32, threads: u32) -> Self {
        let (bytes, unfenced) = (bytes as usize, vec![Vec::new(); threads as usize]);
        let (loaded, fenced) = (vec![0; bytes.div_ceil(16)], vec![0; threads as usize]);
        Self { data: vec![0xff; bytes], state: vec![Byte::UNWRITTEN; bytes], unfenced, fences: 0, loaded, fenced }
    }

    fn idle(&self, address: u32, len: usize) -> Range<usize> {
        let range = address as usize..address as usize + len;
        if range.end > self.data.len() {
            fault(format!("out-of-bounds shared access of {len} bytes at {address}, of {}", self.data.len()));
        }
        if !range.start.is_multiple_of(len) {
            fault(format!("misaligned shared access of {len} bytes at {address}"));
        }
        if self.state[range.clone()].contains(&Byte::IN_FLIGHT) {
            fault(format!("missing wait: a copy to shared address {address} is still in flight"));
        }
        range
    }

    fn written(&self, address: u32, len: usize) -> Range<usize> {
        let range = self.idle(address, len);
        if self.state[range.clone()].contains(&Byte::UNWRITTEN) {
            fault(format!("read of shared address {address}, which nothing has written"));
        }
        range
    }

    /// An ordinary load, of at most 16 bytes.
    pub fn read(&mut self, address: u32, len: usize) -> &[u8] {
        let range = self.written(address, len);
        self.loaded[range.start / 16] = self.fences + 1;
        &self.data[range]
    }

    pub fn read_chunk(&mut self, address: u32) -> [u16; 8] {
        halves(self.read(address, 16))
    }

    /// [`Self::read_chunk`] through the async proxy, as `wgmma` reads.
    pub fn read_chunk_async(&self, address: u32) -> [u16; 8] {
        let chunk = halves(&self.data[self.written(address, 16)]);
        if let Some(Byte(thread)) = self.state[address as usize..][..16].iter().find(|&&byte| byte != Byte::READY) {
            fault(format!("missing proxy fence: wgmma reads shared address {address}, which thread {thread} stored"));
        }
        chunk
    }

    pub fn write(&mut self, thread: usize, address: u32, bytes: &[u8]) {
        let range = self.idle(address, bytes.len());
        self.state[range.clone()].fill(Byte(thread as u16));
        self.data[range.clone()].copy_from_slice(bytes);
        self.unfenced[thread].push(range);
    }

    pub fn fence(&mut self, thread: usize) {
        self.fences += 1;
        self.fenced[thread] = self.fences;
        for at in self.unfenced[thread].drain(..).flatten() {
            if self.state[at] == Byte(thread as u16) {
                self.state[at] = Byte::READY;
            }
        }
    }

    pub fn start(&mut self, to: u32, data: [u8; 16]) -> Transfer {
        let range = self.idle(to, 16);
        self.state[range].fill(Byte::IN_FLIGHT);
        Transfer { to, data }
    }

    /// [`Self::start`] through the async proxy, which no barrier orders after an ordinary load.
    pub fn start_by_tma(&mut self, thread: usize, to: u32, data: [u8; 16]) -> Transfer {
        let transfer = self.start(to, data);
        if self.loaded[to as usize / 16] > self.fenced[thread] {
            fault(format!("missing proxy fence: TMA overwrites shared address {to}, which an ordinary load read"));
        }
        transfer
    }

    pub fn land(&mut self, transfers: impl IntoIterator<Item = Transfer>) {
        for Transfer { to, data } in transfers {
            let range = to as usize..to as usize + 16;
            self.state[range.clone()].fill(Byte::READY);
            self.data[range].copy_from_slice(&data);
        }
    }
}

fn halves(chunk: &[u8]) -> [u16; 8] {
    std::array::from_fn(|i| u16::from_le_bytes([chunk[2 * i], chunk[2 * i + 1]]))
}

/// The 128-byte swizzle, which the hardware applies to address bits.
pub fn swizzle(address: u32) -> u32 {
    address ^ ((address >> 7) & 7) << 4
}
