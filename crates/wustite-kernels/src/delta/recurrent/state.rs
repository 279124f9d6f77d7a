//! One head's state in a block's registers.
//!
//! Eight lanes share a row, so that a load covers whole lines and a row's sum takes three shuffles.

use core::array::from_fn;

use wustite_simt::math::{fma, opaque};
use wustite_simt::{Global, Shared, block, copy, warp};

use crate::delta::DIM;

pub const THREADS: u32 = 256;
pub const ROW_LANES: u32 = 8;
/// The rows that a thread has a part of, which are neighbours.
const ROWS: usize = 4;
/// The runs of four columns that it has in each.
const RUNS: usize = 4;

/// A thread's columns of one row.
type Columns = [[f32; 4]; RUNS];

#[inline(always)]
fn first_row() -> u32 {
    block::thread() / ROW_LANES * ROWS as u32
}

#[inline(always)]
fn column(run: usize) -> u32 {
    4 * (block::thread() % ROW_LANES + run as u32 * ROW_LANES)
}

#[inline(always)]
fn load_columns(vector: Shared<f32>) -> Columns {
    from_fn(|run| vector.offset(column(run)).cast().load())
}

#[inline(always)]
fn load_rows(vector: Shared<f32>) -> [f32; ROWS] {
    vector.offset(first_row()).cast().load()
}

#[inline(always)]
pub fn store_rows(vector: Shared<f32>, values: [f32; ROWS]) {
    if block::thread().is_multiple_of(ROW_LANES) {
        vector.offset(first_row()).cast().store(values);
    }
}

pub struct State([Columns; ROWS]);

impl State {
    pub const ZERO: Self = Self([[[0.0; 4]; RUNS]; ROWS]);

    #[inline(always)]
    fn place(state: Global<f32>, row: usize, run: usize) -> Global<[f32; 4]> {
        state.offset(first_row() * DIM + column(0)).offset(row as u32 * DIM + 4 * ROW_LANES * run as u32).cast()
    }

    #[inline(always)]
    pub fn load(from: Global<f32>) -> Self {
        Self(from_fn(|row| from_fn(|run| Self::place(from, row, run).load_from_l2())))
    }

    /// Starts to copy this thread's part of a state to its own places in `staging`.
    #[inline(always)]
    pub fn stage(from: Global<f32>, staging: Shared<f32>) {
        for at in 0..ROWS * RUNS {
            copy::start(Self::staged(staging, at), Self::place(from, at / RUNS, at % RUNS), true);
        }
    }

    #[inline(always)]
    fn staged(staging: Shared<f32>, at: usize) -> Shared<[f32; 4]> {
        staging.cast().offset(opaque(block::thread())).offset(at as u32 * THREADS)
    }

    /// Once the copies of [`Self::stage`] have landed.
    #[inline(always)]
    pub fn load_staged(staging: Shared<f32>) -> Self {
        Self(from_fn(|row| from_fn(|run| Self::staged(staging, row * RUNS + run).load())))
    }

    #[inline(always)]
    pub fn store(&self, to: Global<f32>) {
        for at in 0..ROWS * RUNS {
            Self::place(to, at / RUNS, at % RUNS).store(self.0[at / RUNS][at % RUNS]);
        }
    }

    #[inline(always)]
    fn decay(&mut self, decay: f32) {
        for element in self.0.as_flattened_mut().as_flattened_mut() {
            *element *= decay;
        }
    }

    #[inline(always)]
    fn add_outer_product(&mut self, rows: [f32; ROWS], columns: Columns) {
        for row in 0..ROWS {
            for at in 0..4 * RUNS {
                let element = &mut self.0[row][at / 4][at % 4];
                *element = fma(rows[row], columns[at / 4][at % 4], *element);
            }
        }
    }

    /// This lane's part of each row's product.
    #[inline(always)]
    fn parts(&self, columns: Columns) -> [f32; ROWS] {
        let mut sums = [0.0; ROWS];
        for row in 0..ROWS {
            for at in 0..4 * RUNS {
                sums[row] = fma(self.0[row][at / 4][at % 4], columns[at / 4][at % 4], sums[row]);
            }
        }
        sums
    }

    #[inline(always)]
    fn times(&self, columns: Columns) -> [f32; ROWS] {
        let mut sums = self.parts(columns);
        for row in 0..ROWS {
            sums[row] = warp::reduce::<ROW_LANES>(sums[row], |a, b| a + b);
        }
        sums
    }

    /// Takes in a token, and gives its correction: what each row gained, as a multiple of the key.
    #[inline(always)]
    pub fn learn(&mut self, decay: f32, beta: f32, key: Shared<f32>, value: Shared<f32>) -> [f32; ROWS] {
        let (key, value) = (load_columns(key), load_rows(value));
        self.decay(decay);
        let recalled = self.times(key);
        let corrections = from_fn(|row| beta * (value[row] - recalled[row]));
        self.add_outer_product(corrections, key);
        corrections
    }

    /// Repeats what [`Self::learn`] did, to the bit.
    #[inline(always)]
    pub fn replay(&mut self, decay: f32, key: Shared<f32>, correction: Shared<f32>) {
        self.decay(decay);
        self.add_outer_product(load_rows(correction), load_columns(key));
    }

    #[inline(always)]
    pub fn recall(&self, query: Shared<f32>, out: Shared<f32>) {
        store_rows(out, self.times(load_columns(query)));
    }

    /// [`Self::recall`] with no shuffles. It fills [`ROW_LANES`] rows, for [`add_parts`].
    #[inline(always)]
    pub fn recall_in_parts(&self, query: Shared<f32>, parts: Shared<f32>) {
        parts.cast().offset(block::thread()).store(self.parts(load_columns(query)));
    }
}

/// A lane's four channels of what [`State::recall`] would have stored, to the bit.
///
/// Lanes take the parts in different orders, to keep to different banks. Each order pairs them as the shuffles do.
#[inline(always)]
pub fn add_parts(parts: Shared<f32>) -> [f32; ROWS] {
    let first = parts.cast::<[f32; ROWS]>().offset(ROW_LANES * warp::lane());
    let [a, b, c, d, e, f, g, h]: [_; ROW_LANES as usize] =
        from_fn(|part| first.offset(part as u32 ^ (warp::lane() % ROW_LANES)).load());
    from_fn(|i| ((a[i] + b[i]) + (c[i] + d[i])) + ((e[i] + f[i]) + (g[i] + h[i])))
}
