//! One entry of a stream, from its delivery until it is settled.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use redis::{ScriptInvocation, Value};
use tower_drain::BoxError;

use super::consumer::{Consumer, SETTLE};
use crate::broker::{ATTEMPTS, Delivery, ERROR, ID, PREFIX, QUEUE, Record, Reply, millis, owned};

/// What `settle.lua` answers for an entry that it cannot park.
const TRIMMED: u8 = 2;

pub(super) struct Entry {
    consumer: Arc<Consumer>,
    id: String,
    /// The names and values, with any saved payload in place of the first one.
    fields: Vec<(Bytes, Bytes)>,
    deliveries: u32,
    strikes: u32,
    /// Whether a renewal may have stored another payload than the delivered one.
    has_saved: AtomicBool,
}

impl Entry {
    /// Reads `[id, fields]` from XREADGROUP, or the longer rows of `reclaim.lua`. An entry that is
    /// gone from the stream gives its id as the error.
    pub(super) fn parse(consumer: &Arc<Consumer>, row: Value) -> Result<Self, String> {
        let mut row = row.into_sequence().unwrap_or_default().into_iter();
        let id = text(&row.next().map(bytes).unwrap_or_default());
        let Some(Ok(fields)) = row.next().map(Value::into_map_iter) else { return Err(id) };
        let mut fields: Vec<_> = fields.map(|(name, value)| (bytes(name), bytes(value))).collect();
        let deliveries = number(row.next()).max(1);
        let strikes = number(row.next());
        let payload = fields.iter_mut().find(|(name, _)| *name == consumer.settings.field);
        if let (Some((_, payload)), Some(saved)) = (payload, row.next()) {
            *payload = bytes(saved);
        }
        let consumer = consumer.clone();
        Ok(Self { consumer, id, fields, deliveries, strikes, has_saved: false.into() })
    }

    fn field(&self, name: &str) -> Option<&Bytes> {
        self.fields.iter().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    fn script(&self, verb: &str) -> ScriptInvocation<'static> {
        let mut script = self.consumer.place.script(&SETTLE);
        script.arg(verb).arg(&self.id).arg(self.deliveries);
        script
    }

    /// Adds the payload, unless Redis has it already.
    fn add_payload(&self, script: &mut ScriptInvocation<'_>, payload: &Bytes) {
        if self.has_saved.load(Relaxed) || self.payload().is_ok_and(|own| own != payload) {
            self.has_saved.store(true, Relaxed);
            script.arg(&**payload);
        }
    }

    /// A call that stores a copy with the producer's fields and this payload.
    fn copy(&self, verb: &str, payload: &Bytes) -> ScriptInvocation<'static> {
        let mut script = self.script(verb);
        let is_ours = |name: &Bytes| name.starts_with(PREFIX.as_bytes());
        for (name, value) in self.fields.iter().filter(|(name, _)| !is_ours(name)) {
            let value = if *name == self.consumer.settings.field { payload } else { value };
            script.arg(&**name).arg(&**value);
        }
        script.arg(ID).arg(self.id());
        script
    }

    async fn run(&self, script: ScriptInvocation<'_>) -> Result<(), BoxError> {
        owned(self.consumer.connection.run(script).await?)
    }
}

impl Delivery for Entry {
    fn id(&self) -> String {
        self.field(ID).map_or_else(|| self.id.clone(), text)
    }

    fn payload(&self) -> Result<Bytes, String> {
        let field = &self.consumer.settings.field;
        self.field(field).cloned().ok_or_else(|| format!("it has no field '{field}'"))
    }

    fn headers(&self) -> Vec<(String, String)> {
        let others = self.fields.iter().filter(|(name, _)| *name != self.consumer.settings.field);
        others.map(|(name, value)| (text(name), text(value))).collect()
    }

    fn record(&self) -> Record {
        Record { attempts: self.deliveries - 1, strikes: self.strikes }
    }

    fn ack(&self) -> Reply<'_> {
        Box::pin(async {
            owned(self.consumer.acks.call((self.id.clone(), self.deliveries)).await?)
        })
    }

    fn renew(&self, payload: Bytes) -> Reply<'_> {
        let mut script = self.script("renew");
        self.add_payload(&mut script, &payload);
        if self.has_saved.load(Relaxed)
            && self.record().is_cleared_by_progress(&self.consumer.settings)
        {
            script.arg("clear");
        }
        Box::pin(self.run(script))
    }

    fn isolate(&self) -> Reply<'_> {
        let mut script = self.script("isolate");
        script.arg(Record::GUILTY);
        Box::pin(self.run(script))
    }

    /// Leaves the entry pending. No copy is added, so other groups do not see the job twice.
    fn release(&self, payload: Bytes, record: Record, pause: Duration) -> Reply<'_> {
        let mut script = self.script("park");
        script.arg(record.attempts).arg(record.strikes).arg(millis(pause));
        self.add_payload(&mut script, &payload);
        Box::pin(async move {
            match self.consumer.connection.run(script).await? {
                TRIMMED => self.run(self.copy("add", &payload)).await,
                answer => owned(answer != 0),
            }
        })
    }

    fn bury(&self, payload: Bytes, attempts: u32, error: String) -> Reply<'_> {
        let mut script = self.copy("bury", &payload);
        script.arg(ATTEMPTS).arg(attempts).arg(ERROR).arg(error);
        script.arg(QUEUE).arg(&self.consumer.settings.queue);
        Box::pin(self.run(script))
    }
}

fn bytes(value: Value) -> Bytes {
    if let Value::BulkString(bytes) = value { bytes.into() } else { Bytes::new() }
}

fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn number(value: Option<Value>) -> u32 {
    if let Some(Value::Int(number)) = value { u32::try_from(number).unwrap_or(u32::MAX) } else { 0 }
}
