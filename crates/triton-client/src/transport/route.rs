//! Sets the headers by which a balancer sends related calls to the same replica.

use std::sync::OnceLock;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tonic::Status;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::Channel;
use wingbeat_core::{Request, random_bits};

use super::grpc::grpc_inference_service_client::GrpcInferenceServiceClient;
use super::grpc::{ModelInferRequest, ModelStreamInferResponse};

/// Prompt log-probabilities can be far larger than gRPC's usual 4 MiB.
const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// A balancer hashes this header to pick a replica.
const AFFINITY_HEADER: &str = "x-wingbeat-affinity";
/// The affinity hashes this many tokens. Prompts that differ within them share too short a prefix
/// to gain from the same replica.
const AFFINITY_TOKENS: usize = 64;

/// Sends a request, and later its cancellation, to the same replica.
pub struct Route {
    affinity: u64,
    /// The balancer's sticky cookies from the first call. Under load, the affinity alone may pick
    /// another replica.
    cookies: OnceLock<AsciiMetadataValue>,
}

impl Route {
    pub fn new(affinity: u64) -> Self {
        Self { affinity, cookies: OnceLock::new() }
    }

    /// The responses must be read to their end, since dropping them sooner resets the call.
    pub fn call(
        &self,
        channel: Channel,
        message: ModelInferRequest,
    ) -> impl Stream<Item = Result<ModelStreamInferResponse, Status>> {
        let mut call = tonic::Request::new(stream::iter([message]));
        call.metadata_mut().insert(AFFINITY_HEADER, self.affinity.into());
        if let Some(cookies) = self.cookies.get() {
            call.metadata_mut().insert("cookie", cookies.clone());
        }
        let mut client =
            GrpcInferenceServiceClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let begun = async move {
            let response = client.model_stream_infer(call).await?;
            if let Some(cookies) = cookies(response.metadata()) {
                self.cookies.set(cookies).ok();
            }
            Ok::<_, Status>(response.into_inner())
        };
        stream::once(begun).try_flatten().fuse()
    }
}

/// The `cookie` header that returns what a response has set.
fn cookies(headers: &MetadataMap) -> Option<AsciiMetadataValue> {
    let set = headers.get_all("set-cookie").into_iter();
    let pairs: Vec<_> = set.filter_map(|line| line.to_str().ok()?.split(';').next()).collect();
    pairs.join("; ").parse().ok().filter(|_| !pairs.is_empty())
}

/// Requests that could share a cached prefix get the same number, on every proxy and in every
/// release.
pub fn affinity(request: &Request) -> u64 {
    let salt = request.cache_salt.iter().map(|&byte| byte.into());
    let start = request.prompt.iter().take(AFFINITY_TOKENS).map(|&token| token as usize);
    salt.chain(start).fold(0, random_bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keystrokes_share_an_affinity_and_other_files_or_users_do_not() {
        let key = |prompt: &[u32], salt: &[u8]| {
            affinity(&Request {
                prompt: prompt.into(),
                cache_salt: salt.into(),
                ..Request::default()
            })
        };
        let file: Vec<u32> = (0..200).collect();
        assert_eq!(key(&file[..100], b""), key(&file, b""));
        assert_ne!(key(&file[1..], b""), key(&file, b""));
        assert_ne!(key(&file, b"other"), key(&file, b""));
    }

    #[test]
    fn cookies_go_back_without_their_attributes() {
        let mut headers = MetadataMap::new();
        assert_eq!(cookies(&headers), None);
        for line in ["replica=a1; path=/; HttpOnly", "zone=b"] {
            headers.append("set-cookie", line.parse().unwrap());
        }
        assert_eq!(cookies(&headers).unwrap(), "replica=a1; zone=b");
    }
}
