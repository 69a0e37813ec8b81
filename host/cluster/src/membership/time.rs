//! The cluster's time, by which rows expire: that of the majority of the nodes' clocks. It is in microseconds since 1970.
//!
//! Each renewal of a lease tells the leader a node's clock, and brings the cluster's time back. Between renewals a node
//! counts on by its steady clock, so a jump of its own time of day moves nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use wasmgrid_model::{ClusterMap, Error, NodeId, Result};
use wasmgrid_net::message::{CLOCK_SPREAD_MICROS_MAX, ClockReading, TimeGiven};

use super::Membership;

/// A node whose own clock is this near to the cluster's time goes by its own, which no message has delayed.
const TRUSTED_MICROS: i64 = 50_000;
/// How far ahead of a node's time a snapshot's may be, which another node gave.
const SNAPSHOT_LEAD_MICROS_MAX: i64 = 4 * TRUSTED_MICROS;
const READING_AGE_MAX: Duration = Duration::from_secs(2);
/// Of this many members a majority must agree, however few are up.
const QUORUM_MEMBERS_MAX: usize = 5;
const UNKNOWN: i64 = i64::MIN;

/// What a node knows of the cluster's time.
pub(super) struct Time {
    /// From its steady clock.
    offset: AtomicI64,
    /// The highest horizon of any partition that it has heard of. The time stands still rather than fall below that.
    floor: AtomicI64,
}

/// The nodes' clocks, as a leader has heard them. It is told the time and does no I/O.
#[derive(Default)]
pub(super) struct Clocks(BTreeMap<NodeId, (Duration, ClockReading)>);

impl Default for Time {
    fn default() -> Self {
        Self { offset: UNKNOWN.into(), floor: UNKNOWN.into() }
    }
}

impl Clocks {
    pub fn hear(&mut self, now: Duration, node: NodeId, reading: ClockReading) {
        self.0.insert(node, (now, reading));
    }

    /// The cluster's time.
    pub fn give(&mut self, now: Duration, map: &ClusterMap) -> TimeGiven {
        self.0.retain(|_, (heard, _)| now.saturating_sub(*heard) < READING_AGE_MAX);
        let sorted = |time: fn(&ClockReading) -> Option<i64>| {
            let by_now = |(heard, it): &(Duration, _)| Some(time(it)? + micros(now.saturating_sub(*heard)));
            let mut times: Vec<i64> = self.0.values().filter_map(by_now).collect();
            times.sort_unstable();
            times
        };
        let (own, up) = (sorted(|it| Some(it.own)), || map.members.values().filter(|member| member.up));
        let majority = up().count().max(map.members.len().min(QUORUM_MEMBERS_MAX)) / 2 + 1;
        let near = |at: usize| &own[at..own.partition_point(|&time| time <= own[at] + CLOCK_SPREAD_MICROS_MAX)];
        let agreed = (0..own.len()).map(near).max_by_key(|near| near.len()).filter(|near| near.len() >= majority);
        // Without a majority that agrees, the time runs on as it was. If it never ran, the middle clock must do.
        let has_all = own.len() >= majority && up().all(|member| self.0.contains_key(&member.id));
        let time = agreed.and_then(middle).or_else(|| middle(&sorted(|it| it.running)));
        let floor = self.0.values().map(|(_, reading)| reading.floor).max().unwrap_or(UNKNOWN);
        TimeGiven { time: time.or_else(|| middle(&own).filter(|_| has_all)), floor }
    }
}

impl Membership {
    /// The cluster's time. A node knows it a moment after it has first had a lease.
    #[inline]
    pub fn time(&self) -> Result<i64> {
        let running = self.running_time().ok_or_else(|| {
            Error::transient(format!("node `{}` has yet to hear the cluster's time, by which rows expire", self.name()))
        })?;
        Ok(running.max(self.0.time.floor.load(SeqCst)))
    }

    /// How far this node's own clock is ahead of the others'.
    pub fn clock_ahead_micros(&self) -> Option<i64> {
        Some(self.clock().wall_micros() as i64 - self.running_time()?)
    }

    /// Keeps the time at or above a partition's horizon.
    #[inline]
    pub(crate) fn reach_time(&self, horizon: i64) {
        if horizon > self.0.time.floor.load(SeqCst) {
            self.0.time.floor.fetch_max(horizon, SeqCst);
        }
    }

    /// Refuses a time that no node can have reached, so that no reader makes rows expire early.
    pub(crate) fn check_reached(&self, time: i64) -> Result<()> {
        let running = self.running_time().unwrap_or(UNKNOWN);
        if time <= self.time()?.max(running + SNAPSHOT_LEAD_MICROS_MAX) {
            return Ok(());
        }
        Err(Error::transient(format!("node `{}` has yet to reach the time of the snapshot", self.name())))
    }

    pub(super) fn read_clock(&self) -> ClockReading {
        let (own, floor) = (self.clock().wall_micros() as i64, self.0.time.floor.load(SeqCst));
        ClockReading { own, running: self.running_time(), floor }
    }

    /// Takes the leader's answer, which it gave after `asked`.
    pub(super) fn set_time(&self, asked: Duration, TimeGiven { time, floor }: TimeGiven) {
        self.reach_time(floor);
        let Some(time) = time else { return };
        let (now, own) = (micros(self.clock().now()), self.clock().wall_micros() as i64);
        // The leader gave it at some moment between the question and the answer.
        let (least, most) = (time - now, time - micros(asked).min(now));
        let is_trusted =
            (least - TRUSTED_MICROS..=most.min(least + TRUSTED_MICROS) + TRUSTED_MICROS).contains(&(own - now));
        let offset = if is_trusted { own - now } else { self.0.time.offset.load(SeqCst).clamp(least, most) };
        self.0.time.offset.store(offset, SeqCst);
    }

    #[inline]
    fn running_time(&self) -> Option<i64> {
        let offset = self.0.time.offset.load(SeqCst);
        (offset != UNKNOWN).then(|| micros(self.clock().now()) + offset)
    }
}

/// Of two, the earlier, so that one clock cannot end rows early.
fn middle(sorted: &[i64]) -> Option<i64> {
    sorted.get(sorted.len().checked_sub(1)? / 2).copied()
}

#[inline]
fn micros(time: Duration) -> i64 {
    time.as_micros() as i64
}
