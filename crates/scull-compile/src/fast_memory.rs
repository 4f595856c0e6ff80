//! Chooses the intermediates to keep in a small, fast memory.
//!
//! Blocks that do not live at the same time share its bytes. The choice that saves the most traffic is found by dynamic
//! programming over time, whose states are the chosen blocks that are still alive. That bounds only the bytes in use
//! at each step, so the choice is then packed, and amended in the rare case that gaps keep it from fitting.

use std::cmp::Reverse;

use crate::arena::{Block, Occupancy, live_bytes, plan_arena};

/// The states kept at each step. The search is exact while no more than eight blocks are alive at once.
const MOST_STATES: usize = 256;
/// Up to this many blocks, a choice that cannot be packed is replaced by the best one that can.
const EXHAUSTIVE: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Candidate {
    pub block: Block,
    /// The bytes that steps read and write in it. Zero keeps it out, as for an input or an output.
    pub traffic: u64,
}

#[derive(Clone, Debug, Default)]
pub struct FastPlan {
    /// By candidate: its offset in the fast memory, if it is chosen.
    pub offsets: Vec<Option<usize>>,
    pub bytes: usize,
    pub traffic_saved: u64,
}

/// A candidate's index in some list, and its offset.
type Placed = Vec<(usize, usize)>;

/// The candidates' bytes must add up to less than `isize::MAX`.
pub fn plan_fast_memory(candidates: &[Candidate], budget: usize, alignment: usize) -> FastPlan {
    let rounded = |index: usize| {
        let Candidate { block, traffic } = candidates[index];
        Candidate { block: Block { bytes: block.bytes.next_multiple_of(alignment), ..block }, traffic }
    };
    let is_eligible = |Candidate { block, traffic }| traffic > 0 && (1..=budget).contains(&block.bytes);
    let mut indices: Vec<usize> = (0..candidates.len()).filter(|&index| is_eligible(rounded(index))).collect();
    indices.sort_by_key(|&index| candidates[index].block.first);
    let eligible: Vec<Candidate> = indices.iter().map(|&index| rounded(index)).collect();

    let chosen = choose(&eligible, budget);
    let packed = plan_arena(&chosen.iter().map(|&index| eligible[index].block).collect::<Vec<_>>(), alignment);
    let placed = match packed {
        Ok(packed) if packed.bytes <= budget => chosen.into_iter().zip(packed.offsets).collect(),
        _ if eligible.len() <= EXHAUSTIVE => try_every_choice(&eligible, budget),
        Ok(packed) => amend(&eligible, chosen.into_iter().zip(packed.offsets).collect(), budget),
        Err(_) => amend(&eligible, Vec::new(), budget),
    };
    let mut plan = FastPlan { offsets: vec![None; candidates.len()], ..FastPlan::default() };
    for (index, offset) in placed {
        plan.offsets[indices[index]] = Some(offset);
        plan.bytes = plan.bytes.max(offset + eligible[index].block.bytes);
        plan.traffic_saved += eligible[index].traffic;
    }
    plan
}

struct State {
    /// For each step at which chosen blocks end, in order, their bytes. All that matters about the past.
    alive: Vec<(usize, usize)>,
    saved: u64,
    /// The latest choice, in the list of all choices.
    latest: Option<usize>,
}

/// The most valuable candidates whose bytes at no step exceed the budget. They are sorted by their first step.
fn choose(candidates: &[Candidate], budget: usize) -> Vec<usize> {
    let mut choices: Vec<(usize, Option<usize>)> = Vec::new();
    let mut states = vec![State { alive: Vec::new(), saved: 0, latest: None }];
    for (index, &Candidate { block, traffic }) in candidates.iter().enumerate() {
        states.iter_mut().for_each(|state| state.alive.retain(|&(last, _)| last >= block.first));
        states.sort_by(|a, b| a.alive.cmp(&b.alive).then(b.saved.cmp(&a.saved)));
        states.dedup_by(|worse, better| worse.alive == better.alive);
        states.sort_by_key(|state| Reverse(state.saved));
        states.truncate(MOST_STATES);
        for earlier in 0..states.len() {
            let State { alive, saved, latest } = &states[earlier];
            if alive.iter().map(|&(_, bytes)| bytes).sum::<usize>() + block.bytes > budget {
                continue;
            }
            let mut alive = alive.clone();
            match alive.binary_search_by_key(&block.last, |&(last, _)| last) {
                Ok(position) => alive[position].1 += block.bytes,
                Err(position) => alive.insert(position, (block.last, block.bytes)),
            }
            choices.push((index, *latest));
            states.push(State { alive, saved: saved + traffic, latest: Some(choices.len() - 1) });
        }
    }
    let best = states.iter().max_by_key(|state| state.saved).and_then(|state| state.latest);
    std::iter::successors(best, |&choice| choices[choice].1).map(|choice| choices[choice].0).collect()
}

fn steps(candidates: &[Candidate]) -> usize {
    candidates.iter().map(|candidate| candidate.block.last + 1).max().unwrap_or(0)
}

/// Drops the blocks that stick out, and fills the gaps with whatever fits, the most valuable first.
fn amend(candidates: &[Candidate], mut placed: Placed, budget: usize) -> Placed {
    placed.retain(|&(index, offset)| offset + candidates[index].block.bytes <= budget);
    let (mut occupancy, mut is_placed) = (Occupancy::new(steps(candidates)), vec![false; candidates.len()]);
    for &(index, offset) in &placed {
        occupancy.take(candidates[index].block, offset);
        is_placed[index] = true;
    }
    let mut others: Vec<usize> = (0..candidates.len()).filter(|&index| !is_placed[index]).collect();
    others.sort_by_key(|&index| Reverse(candidates[index].traffic));
    for index in others {
        let (block, offset) = (candidates[index].block, occupancy.find(candidates[index].block));
        if offset + block.bytes <= budget {
            occupancy.take(block, offset);
            placed.push((index, offset));
        }
    }
    placed
}

fn try_every_choice(candidates: &[Candidate], budget: usize) -> Placed {
    let members = |set: u32| (0..candidates.len()).filter(move |index| set >> index & 1 == 1);
    let mut sets: Vec<u32> = (0..1 << candidates.len()).collect();
    sets.retain(|&set| live_bytes(members(set).map(|index| candidates[index].block), steps(candidates)) <= budget);
    sets.sort_by_key(|&set| Reverse(members(set).map(|index| candidates[index].traffic).sum::<u64>()));
    let mut placed = Vec::new();
    sets.into_iter().any(|set| stack(candidates, set, budget, &mut placed));
    placed
}

/// Extends `placed` by the candidates in `set`, if they fit. Any packing can be pushed down until each block rests on
/// another or on the floor, so it is enough to try the orders in which offsets never fall.
fn stack(candidates: &[Candidate], set: u32, budget: usize, placed: &mut Placed) -> bool {
    for index in (0..candidates.len()).filter(|index| set >> index & 1 == 1) {
        let block = candidates[index].block;
        let top = |&(other, offset): &(usize, usize)| {
            let other = candidates[other].block;
            (other.first <= block.last && block.first <= other.last).then_some(offset + other.bytes)
        };
        let offset = placed.iter().filter_map(top).max().unwrap_or(0);
        if offset + block.bytes > budget {
            return false;
        }
        if placed.last().is_none_or(|&(before, below)| (below, before) < (offset, index)) {
            placed.push((index, offset));
            if stack(candidates, set & !(1 << index), budget, placed) {
                return true;
            }
            placed.pop();
        }
    }
    set == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(random: &mut fastrand::Rng, count: usize, steps: usize) -> Vec<Candidate> {
        let candidate = |_| {
            let first = random.usize(..steps);
            let block = Block { bytes: random.usize(..6), first, last: first + random.usize(..4) };
            Candidate { block, traffic: block.bytes as u64 * random.u64(..5) }
        };
        (0..count).map(candidate).collect()
    }

    fn collide((a, at): (Block, usize), (b, bt): (Block, usize)) -> bool {
        a.first <= b.last && b.first <= a.last && at < bt + b.bytes && bt < at + a.bytes
    }

    /// Tries every offset for every block, and leaving it out.
    fn brute_force(candidates: &[Candidate], budget: usize, placed: &mut Vec<(Block, usize)>) -> u64 {
        let [Candidate { block, traffic }, rest @ ..] = candidates else { return 0 };
        let mut best = brute_force(rest, budget, placed);
        for offset in (0..budget).filter(|offset| *traffic > 0 && offset + block.bytes <= budget) {
            if !placed.iter().any(|&other| collide((*block, offset), other)) {
                placed.push((*block, offset));
                best = best.max(traffic + brute_force(rest, budget, placed));
                placed.pop();
            }
        }
        best
    }

    fn checked_plan(candidates: &[Candidate], budget: usize) -> FastPlan {
        let plan = plan_fast_memory(candidates, budget, 1);
        let chosen: Vec<_> = candidates.iter().zip(&plan.offsets).filter_map(|(c, at)| Some((c, (*at)?))).collect();
        for (index, &(candidate, offset)) in chosen.iter().enumerate() {
            assert!(candidate.traffic > 0 && offset + candidate.block.bytes <= plan.bytes && plan.bytes <= budget);
            assert!(!chosen[..index].iter().any(|&(other, at)| collide((candidate.block, offset), (other.block, at))));
        }
        assert_eq!(plan.traffic_saved, chosen.iter().map(|(candidate, _)| candidate.traffic).sum::<u64>());
        plan
    }

    #[test]
    fn small_cases_equal_brute_force() {
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (candidates, budget) = (draw(&mut random, 1 + seed as usize % EXHAUSTIVE, 7), random.usize(..10));
            let best = brute_force(&candidates, budget, &mut Vec::new());
            assert_eq!(checked_plan(&candidates, budget).traffic_saved, best, "seed {seed}");
            if budget > 0 && seed % 10 == 0 {
                let candidates: Vec<_> = candidates.into_iter().filter(|c| c.block.bytes > 0).collect();
                let found = try_every_choice(&candidates, budget).into_iter().map(|(i, _)| candidates[i].traffic);
                assert_eq!(found.sum::<u64>(), best, "seed {seed}");
            }
        }
    }

    #[test]
    fn large_cases_come_close_to_the_bound_that_ignores_gaps() {
        for seed in 0..20 {
            let mut candidates = draw(&mut fastrand::Rng::with_seed(seed), 300, 200);
            candidates.sort_by_key(|candidate| candidate.block.first);
            let bound: u64 = choose(&candidates, 10).into_iter().map(|index| candidates[index].traffic).sum();
            let saved = checked_plan(&candidates, 10).traffic_saved;
            assert!(saved * 10 >= bound * 9, "seed {seed}: {saved} of {bound}");
        }
    }

    #[test]
    fn a_chain_shares_the_room_of_two_blocks() {
        let link = |first| Candidate { block: Block { bytes: 100, first, last: first + 1 }, traffic: 200 };
        let plan = plan_fast_memory(&(0..50).map(link).collect::<Vec<_>>(), 300, 128);
        assert_eq!((plan.bytes, plan.traffic_saved), (256, 50 * 200));
    }
}
