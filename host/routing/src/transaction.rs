//! What every caller of a transaction does, be it a client or a node that runs a job: take steps, show that it is
//! still there, and try again after a conflict.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use wasmgrid_model::limits::{
    LOCK_WAIT_MAX, TRANSACTION_IDLE_MAX, TRANSACTION_PARTITIONS_MAX, TRANSACTION_SILENCE_MAX,
};
use wasmgrid_model::{Change, Error, ErrorKind, PartitionId, Result, TransactionId, WriteId};
use wasmgrid_net::Target;
use wasmgrid_net::message::{
    Act, Request, Response, Step, Ticket, TransactionRequest, TransactionResponse, unexpected,
};

use crate::retry::POLL_EVERY;
use crate::write_ids::random_id;
use crate::{Attempt, Policy, Route, Router};

const KEEP_EVERY: Duration = Duration::from_millis(500);
/// Lost attempts that are repeated at once, since waiting for locks paces them. Later ones have another cause.
const PROMPT_ATTEMPTS: u32 = 8;
/// However long its attempts take, a transaction gets enough of them to become the oldest.
const ATTEMPTS_MIN: u32 = 2 * PROMPT_ATTEMPTS;

/// The attempts at one transaction.
pub struct Attempts {
    id: TransactionId,
    timeout: Duration,
    first_lost: Option<Instant>,
}

/// Keeps one attempt's locks while it lives, and frees them when it is dropped.
pub struct Presence {
    state: Arc<Mutex<State>>,
    _dropped: oneshot::Sender<()>,
}

/// While one lives, its transaction is not idle.
pub struct Activity(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    partitions: BTreeSet<PartitionId>,
    activities: usize,
    idle: Duration,
}

impl Router {
    /// Sends a request about a transaction that is harmless to repeat. `None` is a plain `Done`.
    pub async fn transact(
        &self,
        (id, at): (TransactionId, PartitionId),
        policy: Policy,
        mut act: impl FnMut(WriteId) -> Act,
    ) -> Result<Option<TransactionResponse>> {
        let request = |write| TransactionRequest { id, at, act: act(write) };
        unwrap(self.call(Route::Primary(at), policy, request).await?)
    }

    /// Sends one that must not be carried out twice. If it goes unanswered, the attempt is lost.
    pub async fn transact_once(
        &self,
        (id, at): (TransactionId, PartitionId),
        policy: Policy,
        act: impl Fn() -> Act,
    ) -> Result<Option<TransactionResponse>> {
        unwrap(self.call_once(at, policy, || TransactionRequest { id, at, act: act() }.into()).await?)
    }

    /// The same for any request of a transaction to a partition's primary.
    pub async fn call_once(&self, at: PartitionId, policy: Policy, request: impl Fn() -> Request) -> Result<Response> {
        let send = |attempt: Attempt| {
            let request = request();
            async move { attempt.call(request).await }
        };
        self.retry_unsent(Route::Primary(at), policy, send).await
    }

    /// As [`Router::retry`], but a request that may have arrived is not repeated: the transaction's attempt is lost.
    pub async fn retry_unsent<T, F>(&self, route: Route, policy: Policy, send: impl Fn(Attempt) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let in_doubt = &AtomicBool::new(false);
        let send = |attempt: Attempt| {
            let lost = || match route {
                Route::Primary(at) => attempt.map().describe(at),
                _ => "the node that ran its statement".to_owned(),
            };
            let sent = match in_doubt.swap(true, Relaxed) {
                true => Err(Error::conflict(format!("the transaction lost touch with {}; run it again", lost()))),
                false => Ok(send(attempt)),
            };
            async move {
                let answer = sent?.await;
                in_doubt.store(answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown), Relaxed);
                answer
            }
        };
        self.retry(route, policy, send).await
    }

    /// Takes a step, and gives the ticket and the rows read.
    pub async fn step(&self, id: TransactionId, at: PartitionId, step: Step) -> Result<(Ticket, Vec<Change>)> {
        // It may wait once for what it writes, and once for what it reads.
        match self.transact_once((id, at), Policy::READ.running(2 * LOCK_WAIT_MAX), || Act::Step(step.clone())).await? {
            Some(TransactionResponse::Stepped { ticket, found }) => Ok((ticket, found)),
            _ => Err(unexpected()),
        }
    }

    /// Frees a transaction's locks in a partition, and fails unless it held them until now.
    pub async fn release(&self, id: TransactionId, at: PartitionId, ticket: Ticket) -> Result<()> {
        self.transact_once((id, at), Policy::READ, || Act::Release(Some(ticket))).await.map(drop)
    }

    /// Tells each node once, since it does no harm to miss one.
    async fn keep(&self, id: TransactionId, partitions: BTreeSet<PartitionId>) {
        let (map, mut led) = (self.map(), BTreeMap::<_, Vec<_>>::new());
        for at in partitions {
            map.primary(at).into_iter().for_each(|primary| led.entry(primary.id).or_default().push(at));
        }
        let tell = |(node, partitions): (_, Vec<_>)| {
            let request = TransactionRequest { id, at: partitions[0], act: Act::Keep(partitions) };
            timeout(KEEP_EVERY, self.pool().call(Target::member(&map.members[&node], map.index), request))
        };
        join_all(led.into_iter().map(tell)).await;
    }
}

impl Attempts {
    /// For a transaction that is tried for `timeout` from its first conflict.
    pub fn new(call: u64, began_micros: u64, timeout: Duration) -> Self {
        Self { id: TransactionId::new(began_micros, call), timeout, first_lost: None }
    }

    /// The same for a client, under a new id.
    pub fn of_client(router: &Router) -> Self {
        Self::new(random_id(), router.shared.ids.micros(Instant::now()), router.timeout())
    }

    /// The current attempt.
    pub fn id(&self) -> TransactionId {
        self.id
    }

    /// Moves on to the next attempt, or gives up with the conflict that ended this one.
    pub async fn lost(&mut self, conflict: Error) -> Result<()> {
        self.id = self.id.next();
        let (attempt, tried) = (self.id.attempt, self.first_lost.get_or_insert_with(Instant::now).elapsed());
        if attempt >= ATTEMPTS_MIN && tried >= self.timeout {
            return Err(conflict.context(format_args!("gave up after {attempt} attempts")));
        }
        if attempt > PROMPT_ATTEMPTS {
            sleep(POLL_EVERY.min(Duration::from_millis(1) * (attempt - PROMPT_ATTEMPTS).pow(2))).await;
        }
        Ok(())
    }
}

impl Presence {
    /// Starts the task that speaks for an attempt.
    pub fn start(router: &Router, id: TransactionId) -> Self {
        let (state, (_dropped, dropped)) = (Arc::<Mutex<State>>::default(), oneshot::channel());
        tokio::spawn(speak_for(router.with_timeout(TRANSACTION_SILENCE_MAX), id, state.clone(), dropped));
        Self { state, _dropped }
    }

    /// Notes a partition, before the first step there.
    pub fn enter(&self, at: PartitionId) -> Result<()> {
        let partitions = &mut self.state.lock().partitions;
        if partitions.len() >= TRANSACTION_PARTITIONS_MAX && !partitions.contains(&at) {
            return Err(Error::refused(format!(
                "a transaction may use at most {TRANSACTION_PARTITIONS_MAX} partitions; split it"
            )));
        }
        partitions.insert(at);
        Ok(())
    }

    /// Begins some work of the transaction, unless it has been idle for too long.
    pub fn activity(&self) -> Result<Activity> {
        let mut state = self.state.lock();
        if state.idle >= TRANSACTION_IDLE_MAX {
            return Err(Error::refused(format!(
                "the transaction was rolled back after {TRANSACTION_IDLE_MAX:?} without a request; do slow work \
                 before it begins"
            )));
        }
        (state.activities, state.idle) = (state.activities + 1, Duration::ZERO);
        Ok(Activity(self.state.clone()))
    }

    /// Leaves the locks to someone else, who has freed them or will.
    pub fn forget(&self) {
        self.state.lock().partitions.clear();
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.lock().activities -= 1;
    }
}

async fn speak_for(router: Router, id: TransactionId, state: Arc<Mutex<State>>, mut dropped: oneshot::Receiver<()>) {
    let keep = async {
        let mut due = Instant::now();
        loop {
            due += KEEP_EVERY;
            tokio::time::sleep_until(due).await;
            let partitions = {
                let mut state = state.lock();
                if state.activities == 0 {
                    state.idle += KEEP_EVERY;
                }
                if state.idle >= TRANSACTION_IDLE_MAX {
                    return;
                }
                state.partitions.clone()
            };
            Box::pin(router.keep(id, partitions)).await;
        }
    };
    tokio::select! {
        biased;
        _ = &mut dropped => {}
        () = keep => {}
    }
    let partitions = std::mem::take(&mut state.lock().partitions);
    join_all(partitions.into_iter().map(|at| router.transact((id, at), Policy::READ, |_| Act::Release(None)))).await;
}

fn unwrap(response: Response) -> Result<Option<TransactionResponse>> {
    match response {
        Response::Transaction(response) => Ok(Some(*response)),
        Response::Done => Ok(None),
        _ => Err(unexpected()),
    }
}
