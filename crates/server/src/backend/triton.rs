//! The engine in a Triton server.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use wingbeat_core::{Error, ValidRequest};
use wingbeat_triton_client::{Probed, TritonClient};

use super::{CallInfo, Description, Generator, Submitted};

impl Generator for TritonClient {
    fn describe(&self) -> BoxFuture<'_, Result<Description, Error>> {
        Box::pin(async {
            let Probed { bounds, editor_context, fingerprint, .. } =
                TritonClient::describe(self).await?;
            Ok(Description { bounds, editor_context, fingerprint })
        })
    }

    fn submit(
        &self,
        requests: Vec<ValidRequest>,
        call: CallInfo,
    ) -> BoxFuture<'_, Result<Submitted, Error>> {
        Box::pin(async move {
            let fingerprint = Arc::default();
            Ok(Submitted {
                events: TritonClient::submit(self, requests, &call.id, &fingerprint).await?,
                fingerprint,
            })
        })
    }

    /// Each sequence travels alone: as tensors, as a message, and again so inside Triton.
    fn prompt_copies(&self) -> usize {
        4
    }

    fn health(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(TritonClient::health(self))
    }

    fn settle(&self) -> BoxFuture<'_, ()> {
        Box::pin(TritonClient::settle(self))
    }
}
