//! Asks the engine behind Triton's HTTP port whether it would serve a request. Triton's own health
//! routes stay green after the engine has lost its GPU.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use ureq::{AgentBuilder, OrAnyStatus};
use wingbeat_model::triton_folder::STREAMING_MODEL;
use wingbeat_wire::HEALTH_CHECK;
use wingbeat_wire::schema::{INPUT_IDS, INPUT_LENGTHS, REQUEST_OUTPUT_LEN};

/// This is shorter than the compose files give their check, so that the reason is still printed.
const TIMEOUT: Duration = Duration::from_secs(4);

/// `kind` is `live`, or `ready` to fail for a replica that is draining too.
pub fn check(address: &str, kind: &str) -> Result<()> {
    let probe = json!({
        INPUT_IDS.name: [0],
        INPUT_LENGTHS.name: 1,
        REQUEST_OUTPUT_LEN.name: 0,
        HEALTH_CHECK: kind,
    });
    let agent = AgentBuilder::new().try_proxy_from_env(false).timeout(TIMEOUT);
    let url = format!("http://{address}/v2/models/{STREAMING_MODEL}/generate");
    let response = agent.timeout_connect(TIMEOUT).build().post(&url).send_json(probe);
    let response = response.or_any_status()?;
    ensure!(response.status() == 200, "{url} answered: {}", response.into_string()?);
    Ok(())
}
