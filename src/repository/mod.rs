//! The configs of a Triton model repository, for the commands that write them and the backend that
//! loads them.

pub mod auto_complete;
pub mod config_file;
pub mod parameters;

use wingbeat_wire::DataType;
use wingbeat_wire::schema::Port;

/// A tensor's type, as a config spells it.
fn config_type(port: &Port) -> String {
    match port.data_type {
        DataType::Bytes => "TYPE_STRING".into(),
        other => format!("TYPE_{}", other.name()),
    }
}
