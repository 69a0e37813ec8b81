//! The answers to a partition's recent writes, so that a retry applies nothing twice.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use wasmgrid_model::limits::REQUEST_ID_BYTES_MAX;
use wasmgrid_model::{Error, Result, Retry, WriteId};

const SECOND_MICROS: u64 = 1_000_000;
const AUTO_KEPT_MICROS: u64 = 60 * SECOND_MICROS;
const CHOSEN_KEPT_MICROS: u64 = 24 * 3600 * SECOND_MICROS;
/// A stamp further ahead than this would, once forgotten, shut out every honest one.
const STAMP_LEAD_MICROS_MAX: u64 = 3600 * SECOND_MICROS;
/// Past this the older half is forgotten early, and late retries of those writes are reported unknown.
const AUTO_BYTES_MAX: usize = 1 << 20;
/// Past this new ids are refused, since these may not be forgotten early.
const CHOSEN_BYTES_MAX: usize = 64 << 20;
const KEPT_OVERHEAD_BYTES: usize = 96;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answers {
    /// By caller.
    auto: HashMap<u64, Kept>,
    chosen: HashMap<String, Kept>,
    /// The highest stamp forgotten.
    floor: u64,
    auto_bytes: usize,
    chosen_bytes: usize,
    swept: u64,
}

#[derive(Serialize, Deserialize)]
struct Kept {
    /// The stamp or fingerprint.
    tag: u64,
    time: u64,
    answer: Vec<u8>,
}

impl Answers {
    /// The answer if the write was committed, none if it is new, or an error if that cannot be known.
    pub fn recall(&mut self, id: &WriteId, now: u64) -> Result<Option<Vec<u8>>> {
        self.sweep(now);
        match id {
            WriteId::Auto { caller, stamp } => {
                let present = now.max(self.floor + 1);
                match self.auto.get(caller) {
                    Some(kept) if kept.tag == *stamp => Ok(Some(kept.answer.clone())),
                    kept if *stamp > kept.map_or(self.floor, |kept| kept.tag)
                        && *stamp <= present + STAMP_LEAD_MICROS_MAX =>
                    {
                        Ok(None)
                    }
                    _ => Err(Error::unavailable("the write's timestamp is outside what its partition remembers")
                        .with_retry(Retry::Restamp(present))),
                }
            }
            WriteId::Chosen { id, fingerprint } => match self.chosen.get(id) {
                Some(kept) if kept.tag == *fingerprint => Ok(Some(kept.answer.clone())),
                Some(_) => Err(Error::refused(
                    "that request id was used within a day for another job or other arguments; pick a new one",
                )),
                // The caller adds a little of its own to the user's id.
                None if id.len() > 2 * REQUEST_ID_BYTES_MAX => {
                    Err(Error::refused(format!("a request id has at most {REQUEST_ID_BYTES_MAX} bytes")))
                }
                None if self.chosen_bytes > CHOSEN_BYTES_MAX => Err(Error::unavailable(format!(
                    "the partition holds its limit of {} MiB of answers to request ids; wait until some are a day old, or leave the id out",
                    CHOSEN_BYTES_MAX >> 20
                ))),
                None => Ok(None),
            },
        }
    }

    pub fn remember(&mut self, id: &WriteId, answer: &[u8], time: u64) {
        self.sweep(time);
        let kept = |tag| Kept { tag, time, answer: answer.to_vec() };
        let added = KEPT_OVERHEAD_BYTES + answer.len();
        match id {
            WriteId::Auto { caller, stamp } => {
                if self.auto_bytes > AUTO_BYTES_MAX {
                    let mut times: Vec<u64> = self.auto.values().map(|kept| kept.time).collect();
                    let middle = times.len().saturating_sub(1) / 2;
                    self.forget_auto(*times.select_nth_unstable(middle).1);
                }
                self.auto_bytes += added;
                match self.auto.get_mut(caller) {
                    // A caller's answers are mostly of one size, which spares an allocation.
                    Some(old) if old.answer.len() == answer.len() => {
                        self.auto_bytes -= added;
                        (old.tag, old.time) = (*stamp, time);
                        old.answer.copy_from_slice(answer);
                    }
                    _ => self.auto_bytes -= self.auto.insert(*caller, kept(*stamp)).map_or(0, |old| old.bytes()),
                }
            }
            WriteId::Chosen { id, fingerprint } => {
                self.chosen_bytes += added + id.len();
                self.chosen_bytes -=
                    self.chosen.insert(id.clone(), kept(*fingerprint)).map_or(0, |old| old.bytes() + id.len());
            }
        }
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.auto_bytes + self.chosen_bytes
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("maps of known length always encode")
    }

    /// Also gives the bytes that follow them.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (mut answers, rest): (Self, _) =
            postcard::take_from_bytes(bytes).map_err(|_| Error::refused("the remembered answers are damaged"))?;
        answers.count_bytes();
        Ok((answers, rest))
    }

    fn sweep(&mut self, now: u64) {
        if now.abs_diff(self.swept) >= AUTO_KEPT_MICROS {
            self.swept = now;
            self.chosen.retain(|_, kept| now.saturating_sub(kept.time) < CHOSEN_KEPT_MICROS);
            self.forget_auto(now.saturating_sub(AUTO_KEPT_MICROS));
        }
    }

    fn forget_auto(&mut self, until: u64) {
        let forgotten = self.auto.extract_if(|_, kept| kept.time <= until);
        self.floor = forgotten.fold(self.floor, |floor, (_, kept)| floor.max(kept.tag));
        self.count_bytes();
    }

    fn count_bytes(&mut self) {
        self.auto_bytes = self.auto.values().map(Kept::bytes).sum();
        self.chosen_bytes = self.chosen.iter().map(|(id, kept)| id.len() + kept.bytes()).sum();
    }
}

impl Kept {
    fn bytes(&self) -> usize {
        KEPT_OVERHEAD_BYTES + self.answer.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1000 * SECOND_MICROS;

    #[test]
    fn a_committed_write_is_never_taken_for_a_new_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut answers, mut now, mut done) = (Answers::default(), START, Vec::new());
        for step in 0..60_000 {
            now += if step % 25_000 == 0 { 2 * AUTO_KEPT_MICROS } else { random.u64(1..100) };
            let id = WriteId::Auto { caller: random.u64(..40_000), stamp: now };
            assert_eq!(answers.recall(&id, now), Ok(None), "step {step}");
            answers.remember(&id, &[7], now);
            assert_eq!(answers.recall(&id, now), Ok(Some(vec![7])), "step {step}");
            done.push(id);
            assert_ne!(answers.recall(&done[random.usize(..done.len())], now), Ok(None), "step {step}");
            assert!(answers.bytes() <= AUTO_BYTES_MAX + 100);
        }
        let mut copy = Answers::decode(&answers.encode()).unwrap().0;
        assert!(done.iter().all(|id| copy.recall(id, now) == answers.recall(id, now)));
    }

    #[test]
    fn a_stamp_from_the_far_future_is_sent_back() {
        let error = Answers::default().recall(&WriteId::Auto { caller: 1, stamp: u64::MAX }, START).unwrap_err();
        assert_eq!(error.retry(), Retry::Restamp(START));
    }

    #[test]
    fn a_chosen_id_holds_for_a_day_and_for_one_request() {
        let id = |fingerprint| WriteId::Chosen { id: "january".into(), fingerprint };
        let mut answers = Answers::default();
        answers.remember(&id(1), &[7], START);
        assert!(answers.recall(&id(2), START).is_err());
        assert_eq!(answers.recall(&id(1), START + CHOSEN_KEPT_MICROS - 1), Ok(Some(vec![7])));
        assert_eq!(answers.recall(&id(1), START + CHOSEN_KEPT_MICROS + AUTO_KEPT_MICROS), Ok(None));
    }
}
