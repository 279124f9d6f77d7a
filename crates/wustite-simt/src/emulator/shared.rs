//! Emulated shared memory, which tracks the state of each byte.

use std::ops::Range;

use super::fault;

#[derive(Clone, Copy, PartialEq)]
enum Byte {
    Unwritten,
    InFlight,
    Ready,
}

/// Sixteen bytes on their way to shared memory.
pub struct Transfer {
    to: u32,
    data: [u8; 16],
}

pub struct SharedMemory {
    data: Vec<u8>,
    state: Vec<Byte>,
}

impl SharedMemory {
    pub fn new(bytes: u32) -> Self {
        Self { data: vec![0xff; bytes as usize], state: vec![Byte::Unwritten; bytes as usize] }
    }

    fn idle(&self, address: u32, len: usize) -> Range<usize> {
        let range = address as usize..address as usize + len;
        if range.end > self.data.len() {
            fault(format!("out-of-bounds shared access of {len} bytes at {address}, of {}", self.data.len()));
        }
        if !range.start.is_multiple_of(len) {
            fault(format!("misaligned shared access of {len} bytes at {address}"));
        }
        if self.state[range.clone()].contains(&Byte::InFlight) {
            fault(format!("missing wait: a copy to shared address {address} is still in flight"));
        }
        range
    }

    pub fn read(&self, address: u32, len: usize) -> &[u8] {
        let range = self.idle(address, len);
        if self.state[range.clone()].contains(&Byte::Unwritten) {
            fault(format!("read of shared address {address}, which nothing has written"));
        }
        &self.data[range]
    }

    /// Eight 16-bit elements.
    pub fn read_chunk(&self, address: u32) -> [u16; 8] {
        let bytes = self.read(address, 16);
        std::array::from_fn(|i| u16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]))
    }

    pub fn write(&mut self, address: u32, bytes: &[u8]) {
        let range = self.idle(address, bytes.len());
        self.state[range.clone()].fill(Byte::Ready);
        self.data[range].copy_from_slice(bytes);
    }

    pub fn start(&mut self, to: u32, data: [u8; 16]) -> Transfer {
        let range = self.idle(to, 16);
        self.state[range].fill(Byte::InFlight);
        Transfer { to, data }
    }

    pub fn land(&mut self, transfers: impl IntoIterator<Item = Transfer>) {
        for Transfer { to, data } in transfers {
            let range = to as usize..to as usize + 16;
            self.state[range.clone()].fill(Byte::Ready);
            self.data[range].copy_from_slice(&data);
        }
    }
}

/// The 128-byte swizzle, which the hardware applies to address bits.
pub fn swizzle(address: u32) -> u32 {
    address ^ ((address >> 7) & 7) << 4
}
