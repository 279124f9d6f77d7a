//! Reference counts and the free list.

use super::PagerError;

#[derive(Debug)]
pub(super) struct Pool {
    /// Every holder of each page: sequences and retentions.
    counts: Vec<i32>,
    /// The part of each count that `retain` added, so that a stray release cannot take a sequence's page.
    retained: Vec<i32>,
    free: Vec<i32>,
}

impl Pool {
    pub fn new(pages: usize) -> Self {
        Self { counts: vec![0; pages], retained: vec![0; pages], free: (0..pages as i32).rev().collect() }
    }

    pub fn counts(&self) -> &[i32] {
        &self.counts
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn is_shared(&self, page: i32) -> bool {
        self.counts[page as usize] > 1
    }

    /// Takes `needed` pages, or none.
    pub fn take(&mut self, needed: usize) -> Result<impl Iterator<Item = i32>, PagerError> {
        let free = self.free.len();
        let kept = free.checked_sub(needed).ok_or(PagerError::OutOfPages { needed, free })?;
        for &page in &self.free[kept..] {
            self.counts[page as usize] = 1;
        }
        Ok(self.free.drain(kept..).rev())
    }

    /// Adds a holder to every page, or to none.
    pub fn share(&mut self, pages: &[i32]) -> Result<(), PagerError> {
        for (done, &page) in pages.iter().enumerate() {
            let error = match entry(&mut self.counts, page) {
                None | Some(0) => PagerError::PageNotInUse(page),
                Some(&mut i32::MAX) => PagerError::TooManyHolders(page),
                Some(count) => {
                    *count += 1;
                    continue;
                }
            };
            self.give_back(&pages[..done]);
            return Err(error);
        }
        Ok(())
    }

    /// Removes a holder from every page. Last first, so that the pages are handed out again in the same order.
    pub fn give_back(&mut self, pages: &[i32]) {
        for &page in pages.iter().rev() {
            self.counts[page as usize] -= 1;
            if self.counts[page as usize] == 0 {
                self.free.push(page);
            }
        }
    }

    pub fn retain(&mut self, page: i32) -> Result<(), PagerError> {
        self.share(&[page])?;
        self.retained[page as usize] += 1;
        Ok(())
    }

    pub fn release(&mut self, page: i32) -> Result<(), PagerError> {
        match entry(&mut self.retained, page) {
            None | Some(0) => return Err(PagerError::PageNotRetained(page)),
            Some(retained) => *retained -= 1,
        }
        self.give_back(&[page]);
        Ok(())
    }
}

fn entry(values: &mut [i32], page: i32) -> Option<&mut i32> {
    values.get_mut(usize::try_from(page).ok()?)
}
