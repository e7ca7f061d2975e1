//! A connection that is made again after any failure.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use tokio::sync::Mutex;
use tower_drain::BoxError;

use crate::broker::{Reply, within};
use crate::settings::REPLY_TIMEOUT;

/// Gives the settings for each new connection, such as a password that rotates.
pub(crate) struct Supplier<C>(Arc<dyn Fn() -> Reply<'static, Arc<C>> + Send + Sync>);

impl<C: Send + Sync + 'static> Supplier<C> {
    pub(crate) fn new<F>(supply: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<C, BoxError>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(within(REPLY_TIMEOUT, supply()).map_ok(Arc::new))))
    }

    pub(crate) fn fixed(settings: C) -> Self {
        let settings = Arc::new(settings);
        Self(Arc::new(move || Box::pin(std::future::ready(Ok(settings.clone())))))
    }

    pub(crate) fn get(&self) -> Reply<'static, Arc<C>> {
        (self.0)()
    }
}

impl<C> Clone for Supplier<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The clients' own pools keep a connection that has gone silent, or whose server has become a
/// replica, and neither would ever work again.
pub(crate) struct Reconnecting<C> {
    connect: Box<dyn Fn() -> Reply<'static, C> + Send + Sync>,
    timeout: Duration,
    open: Mutex<Option<Arc<C>>>,
}

impl<C> Reconnecting<C> {
    /// A call that has no answer within `timeout` has failed.
    pub(crate) fn new(
        timeout: Duration,
        connect: impl Fn() -> Reply<'static, C> + Send + Sync + 'static,
    ) -> Self {
        Self { connect: Box::new(connect), timeout, open: Mutex::new(None) }
    }

    pub(crate) async fn call<T, E, F>(&self, call: impl FnOnce(Arc<C>) -> F) -> Result<T, BoxError>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        let used = self.get().await?;
        let reply = within(self.timeout, call(used.clone())).await;
        if reply.is_err() {
            self.open.lock().await.take_if(|open| Arc::ptr_eq(open, &used));
        }
        reply
    }

    pub(crate) async fn get(&self) -> Result<Arc<C>, BoxError> {
        let mut open = self.open.lock().await;
        if let Some(connection) = &*open {
            return Ok(connection.clone());
        }
        let connection = within(REPLY_TIMEOUT, (self.connect)()).await?;
        Ok(open.insert(Arc::new(connection)).clone())
    }
}
