//! Checking the page ids, and copying them into the workspace.
//!
//! A team of warps takes 32 requests, one in each lane, and shares out their ids in runs. So one long request among
//! many short ones does not hold up a single warp.

use wustite_simt::math::div;
use wustite_simt::{Global, block, grid, warp};

use super::scratch::{Scratch, Tally};
use super::{PlanParams, WARPS};
use crate::common::status::Code;

/// The loads that each lane has in flight.
const BATCH: u32 = 8;
const RUN: u32 = 32 * BATCH;

/// One request's ids.
#[derive(Clone, Copy)]
struct Ids {
    from: Global<i32>,
    count: u32,
    first_page: u32,
}

impl Ids {
    /// None for a request past the last, or for a bad one, which has been reported already.
    #[inline(always)]
    fn of(params: &PlanParams, index: u32) -> Self {
        let metadata = &params.metadata;
        if index < metadata.requests
            && let Ok(request) = metadata.request(index, |at| at.load())
        {
            let (from, count) = metadata.pages(index, &request);
            return Self { from, count, first_page: request.first_page };
        }
        Self { from: Global::NULL, count: 0, first_page: 0 }
    }

    #[inline(always)]
    fn in_lane(self, lane: u32) -> Self {
        Self {
            from: Global::at(warp::shuffle_u64(self.from.address(), lane)),
            count: warp::shuffle(self.count, lane),
            first_page: warp::shuffle(self.first_page, lane),
        }
    }

    #[inline(always)]
    fn copy_run(self, params: &PlanParams, scratch: &Scratch, index: u32, run: u32) {
        let at = |step: usize| run * RUN + step as u32 * 32 + warp::lane();
        let mut ids = [0; BATCH as usize];
        for (step, id) in ids.iter_mut().enumerate() {
            *id = self.from.offset(at(step).min(self.count - 1)).load();
        }
        let is_bad = |id: i32| id as u32 >= params.metadata.pool_pages;
        if ids.iter().fold(false, |any, &id| any | is_bad(id)) {
            ids.into_iter().filter(|&id| is_bad(id)).for_each(|id| params.status.report(Code::PageId, index, id));
            scratch.tally(Tally::Faults).fetch_max(1);
            return;
        }
        for (step, &id) in ids.iter().enumerate() {
            if at(step) < self.count {
                params.workspace.page_ids.offset(self.first_page + at(step)).store(id as u32);
            }
        }
    }
}

/// All blocks but block 0 share this.
#[inline(always)]
pub fn copy_page_ids(params: &PlanParams, scratch: &Scratch) {
    let (warps, warp) = ((grid::blocks() - 1) * WARPS, (grid::block() - 1) * WARPS + block::thread() / 32);
    let groups = params.metadata.requests.div_ceil(32);
    let team = div(warps, groups.max(1)).max(1);
    let mut group = div(warp, team);
    let member = warp - group * team;
    while group < groups {
        let own = Ids::of(params, 32 * group + warp::lane());
        let runs = own.count.div_ceil(RUN);
        let end = warp::prefix_sum(runs);
        let (mut run, total) = (member, warp::shuffle(end, 31));
        while run < total {
            let lane = warp::ballot(end <= run).count_ones();
            let first_run = warp::shuffle(end - runs, lane);
            own.in_lane(lane).copy_run(params, scratch, 32 * group + lane, run - first_run);
            run += team;
        }
        group += warps;
    }
}
