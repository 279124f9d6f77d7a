//! The engine's thread, and the queue in front of it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use wustite_engine::{Engine, Event, RequestId};

use super::answer::{Answer, Delta};
use super::error::{ApiError, ApiResult};
use super::metrics::Metrics;
use super::request::Prompt;

/// A client that falls this many pieces behind loses its request, which bounds the memory that it can hold.
const MAX_BACKLOG: usize = 1 << 16;

pub type Updates = tokio::sync::mpsc::Receiver<ApiResult<Delta>>;
type Client = tokio::sync::mpsc::Sender<ApiResult<Delta>>;

pub struct Worker {
    inbox: mpsc::Sender<Message>,
    /// One for each answer that may be running or waiting.
    places: Arc<Semaphore>,
    capacity: usize,
    shared: Arc<Shared>,
}

struct Shared {
    metrics: Metrics,
    draining: AtomicBool,
    failure: OnceLock<String>,
}

enum Message {
    Start {
        prompts: Vec<Prompt>,
        places: OwnedSemaphorePermit,
        client: Client,
        arrived: Instant,
    },
    /// Return once every open request has ended.
    Drain,
    Abort,
}

impl Worker {
    /// The future ends when the engine's thread does: after a drain or an abort, or with a fatal error.
    pub fn start(engine: Engine, capacity: u32) -> Result<(Self, impl Future<Output = Result<()>>)> {
        let metrics = Metrics::new(engine.statistics())?;
        let shared = Arc::new(Shared { metrics, draining: AtomicBool::new(false), failure: OnceLock::new() });
        let ((inbox, messages), (report, outcome)) = (mpsc::channel(), oneshot::channel());
        let mut driver = Driver { engine, open: HashMap::new(), shared: shared.clone() };
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| driver.run(&messages)));
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))).context("the engine failed");
            if let Err(error) = &outcome {
                driver.shared.failure.get_or_init(|| format!("{error:#}"));
            }
            // The clients find their channels closed, and ask why.
            driver.open.clear();
            drop(messages);
            drop(driver);
            _ = report.send(outcome);
        })?;
        let capacity = capacity as usize;
        let worker = Self { inbox, places: Arc::new(Semaphore::new(capacity)), capacity, shared };
        Ok((worker, async { outcome.await.context("the engine failed")? }))
    }

    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    pub fn open_answers(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    pub fn check_health(&self) -> ApiResult<()> {
        let problem = match self.shared.failure.get() {
            Some(failure) => failure,
            None if self.shared.draining.load(Ordering::Relaxed) => "the server is shutting down",
            None => return Ok(()),
        };
        Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem))
    }

    /// Why a request's channel closed before its answers had ended.
    pub fn why_dropped(&self) -> ApiError {
        let too_slow = || ApiError::internal(format!("the client fell {MAX_BACKLOG} tokens behind the stream"));
        self.check_health().err().unwrap_or_else(too_slow)
    }

    /// Says whether this many answers could be queued now.
    pub fn check_room(&self, answers: usize) -> ApiResult<()> {
        self.check_health()?;
        let capacity = self.capacity;
        if answers > capacity {
            return Err(ApiError::invalid("n", format!("{answers} answers can never fit in the queue of {capacity}")));
        }
        if answers > self.places.available_permits() { Err(self.queue_full()) } else { Ok(()) }
    }

    /// Queues prompts that have been checked against the engine's limits.
    pub fn submit(&self, prompts: Vec<Prompt>, arrived: Instant) -> ApiResult<Updates> {
        let answers = prompts.iter().map(|prompt| prompt.answers.len()).sum();
        self.check_room(answers)?;
        let places = self.places.clone().try_acquire_many_owned(answers as u32).map_err(|_| self.queue_full())?;
        let (client, updates) = tokio::sync::mpsc::channel(MAX_BACKLOG);
        self.inbox.send(Message::Start { prompts, places, client, arrived }).map_err(|_| self.why_dropped())?;
        Ok(updates)
    }

    fn queue_full(&self) -> ApiError {
        let message = format!("the queue of {} answers is full; try again shortly", self.capacity);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("queue_full")
    }

    /// Refuses new requests, and lets the open ones end.
    pub fn drain(&self) {
        self.shared.draining.store(true, Ordering::Relaxed);
        _ = self.inbox.send(Message::Drain);
    }

    /// Fails the requests that a drain has left open.
    pub fn abort(&self) {
        _ = self.inbox.send(Message::Abort);
    }
}

struct Driver {
    engine: Engine,
    open: HashMap<RequestId, Open>,
    shared: Arc<Shared>,
}

/// A prompt that the engine is working on.
struct Open {
    client: Client,
    arrived: Instant,
    /// By sample; none once it has ended.
    answers: Vec<Option<Running>>,
}

struct Running {
    answer: Answer,
    first_token: Option<Instant>,
    _place: Option<OwnedSemaphorePermit>,
}

impl Driver {
    fn run(&mut self, messages: &mpsc::Receiver<Message>) -> Result<()> {
        let mut draining = false;
        while !(draining && self.engine.is_idle()) {
            self.shared.metrics.publish(self.engine.statistics());
            let awaited = self.engine.is_idle().then(|| messages.recv().unwrap_or(Message::Abort));
            for message in awaited.into_iter().chain(messages.try_iter()) {
                match message {
                    Message::Start { prompts, places, client, arrived } => {
                        self.add(prompts, places, &client, arrived)?
                    }
                    Message::Drain => draining = true,
                    Message::Abort => return Ok(()),
                }
            }
            let deserted = self.open.iter().filter(|(_, open)| open.client.is_closed());
            for request in deserted.map(|(&request, _)| request).collect::<Vec<_>>() {
                self.abandon(request, "cancelled")?;
            }
            if !self.engine.is_idle() {
                let events = self.engine.step()?;
                let now = Instant::now();
                events.into_iter().try_for_each(|event| self.deliver(event, now))?;
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        prompts: Vec<Prompt>,
        mut places: OwnedSemaphorePermit,
        client: &Client,
        arrived: Instant,
    ) -> Result<()> {
        for Prompt { request, answers } in prompts {
            let running = |answer| Some(Running { answer, first_token: None, _place: places.split(1) });
            let open = Open { client: client.clone(), arrived, answers: answers.into_iter().map(running).collect() };
            self.open.insert(self.engine.add(&request)?, open);
        }
        Ok(())
    }

    fn deliver(&mut self, event: Event, now: Instant) -> Result<()> {
        let Some(open) = self.open.get_mut(&event.request) else { return Ok(()) };
        let Some(running) = &mut open.answers[event.sample] else { return Ok(()) };
        let metrics = &self.shared.metrics;
        let first_token = *running.first_token.get_or_insert_with(|| {
            metrics.first_token(now - open.arrived);
            now
        });
        let Some(update) = running.answer.push(event.token, event.finish).transpose() else { return Ok(()) };
        if let Ok(Delta { end: Some(end), .. }) = &update {
            metrics.answers_ended(end.reason, 1);
            metrics.timing(now - open.arrived, now - first_token, end.tokens);
            self.engine.cancel_sample(event.request, event.sample)?;
            // Its place is free before the client hears, and so before the client's next request.
            open.answers[event.sample] = None;
        }
        let failed = update.is_err();
        if open.client.try_send(update).is_err() || failed {
            self.abandon(event.request, if failed { "error" } else { "cancelled" })?;
        } else if open.answers.iter().all(Option::is_none) {
            self.open.remove(&event.request);
        }
        Ok(())
    }

    /// Ends every answer for the client of `request`, so that none goes on with a piece missing.
    fn abandon(&mut self, request: RequestId, reason: &str) -> Result<()> {
        let Some(client) = self.open.get(&request).map(|open| open.client.clone()) else { return Ok(()) };
        for (request, open) in self.open.extract_if(|_, open| open.client.same_channel(&client)) {
            self.engine.cancel(request)?;
            self.shared.metrics.answers_ended(reason, open.answers.iter().flatten().count());
        }
        Ok(())
    }
}
