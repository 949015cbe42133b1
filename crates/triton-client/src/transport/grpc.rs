//! The gRPC messages, as they are generated from `triton_headers/inference.proto`.

use wingbeat_wire::WireTensor;

use crate::calls::expected::TritonModel;

tonic::include_proto!("inference");

impl ModelInferRequest {
    pub fn new(model: &TritonModel, inputs: Vec<WireTensor>) -> Self {
        let header = |tensor: &WireTensor| TensorHeader {
            name: tensor.spec.name.into(),
            datatype: tensor.data_type.name().into(),
            shape: tensor.shape.clone(),
        };
        Self {
            model_name: model.name.clone(),
            model_version: model.version.map(|version| version.to_string()).unwrap_or_default(),
            id: String::new(),
            inputs: inputs.iter().map(header).collect(),
            raw_input_contents: inputs.iter().map(|tensor| tensor.bytes().to_vec()).collect(),
        }
    }
}
