//! The gRPC messages, as they are generated from `triton_headers/inference.proto`.

use crate::wire::WireTensor;

tonic::include_proto!("inference");

impl ModelInferRequest {
    pub fn new(model: &str, inputs: Vec<WireTensor>) -> Self {
        let header = |tensor: &WireTensor| TensorHeader {
            name: tensor.port.name.into(),
            datatype: tensor.data_type.name().into(),
            shape: tensor.shape.clone(),
        };
        Self {
            model_name: model.into(),
            model_version: String::new(),
            id: String::new(),
            inputs: inputs.iter().map(header).collect(),
            raw_input_contents: inputs.iter().map(|tensor| tensor.bytes().to_vec()).collect(),
        }
    }
}
