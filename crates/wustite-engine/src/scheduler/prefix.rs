//! Keeps full pages after their sequences end, for later prompts that start with the same tokens.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use wustite::pager::{KvPager, SequenceId};

use crate::Result;

/// Names a run of tokens from position 0. Names are never used twice, so evicting a page cannot misdirect a lookup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Prefix(u64);

/// How many of a sequence's pages the cache knows, and the prefix that they spell.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    pages: usize,
    prefix: Prefix,
}

/// The prefix before a page, and the page's own tokens. They are compared whole: a hash alone could collide.
type Key = (Prefix, Arc<[u32]>);

struct Entry {
    key: Key,
    prefix: Prefix,
    /// Its place in `idle`, while no sequence holds it.
    idle_since: Option<u64>,
}

#[derive(Default)]
pub(super) struct PrefixCache {
    pages: HashMap<Key, i32>,
    entries: HashMap<i32, Entry>,
    /// Pages that only the cache holds, least recently used first.
    idle: BTreeMap<u64, i32>,
    clock: u64,
}

impl PrefixCache {
    pub fn idle_pages(&self) -> usize {
        self.idle.len()
    }

    /// Starts a sequence on the longest cached run of full pages at the start of `tokens`.
    pub fn start(&mut self, pager: &mut KvPager, tokens: &[u32]) -> Result<(SequenceId, Cursor)> {
        let (mut found, mut prefix) = (Vec::new(), Prefix::default());
        for page_tokens in tokens.chunks_exact(pager.page_size()) {
            let page = self.pages.get(&(prefix, page_tokens.into()));
            let Some((&page, entry)) = page.and_then(|page| Some((page, self.entries.get_mut(page)?))) else { break };
            if let Some(since) = entry.idle_since.take() {
                self.idle.remove(&since);
            }
            prefix = entry.prefix;
            found.push(page);
        }
        Ok((pager.allocate_from(&found)?, Cursor { pages: found.len(), prefix }))
    }

    /// Records the full pages of `tokens`, whose keys and values a submitted step has written.
    pub fn record(&mut self, pager: &mut KvPager, id: SequenceId, tokens: &[u32], cursor: &mut Cursor) -> Result<()> {
        for page_tokens in tokens.chunks_exact(pager.page_size()).skip(cursor.pages) {
            let page = pager.pages(id)?[cursor.pages];
            let key = (cursor.prefix, Arc::from(page_tokens));
            let known = self.entries.get(&page).or_else(|| self.entries.get(self.pages.get(&key)?));
            let prefix = match known {
                Some(entry) => entry.prefix,
                None => {
                    pager.retain_page(page)?;
                    self.clock += 1;
                    self.pages.insert(key.clone(), page);
                    self.entries.insert(page, Entry { key, prefix: Prefix(self.clock), idle_since: None });
                    Prefix(self.clock)
                }
            };
            *cursor = Cursor { pages: cursor.pages + 1, prefix };
        }
        Ok(())
    }

    /// Ends a sequence. Its last pages go idle first, since a page is of no use without those before it.
    pub fn release(&mut self, pager: &mut KvPager, id: SequenceId) -> Result<()> {
        for &page in pager.pages(id)?.iter().rev() {
            if let Some(entry) = self.entries.get_mut(&page).filter(|_| pager.ref_counts()[page as usize] == 2) {
                self.clock += 1;
                entry.idle_since = Some(self.clock);
                self.idle.insert(self.clock, page);
            }
        }
        Ok(pager.release(id)?)
    }

    /// Evicts idle pages until `pages` are free, and says whether that many are.
    pub fn make_room(&mut self, pager: &mut KvPager, pages: usize) -> Result<bool> {
        while pager.free_pages() < pages {
            let Some((_, page)) = self.idle.pop_first() else { return Ok(false) };
            if let Some(entry) = self.entries.remove(&page) {
                self.pages.remove(&entry.key);
            }
            pager.release_page(page)?;
        }
        Ok(true)
    }
}
