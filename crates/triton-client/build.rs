//! Generates the gRPC client of Triton.

const HEADERS: &str = "../../triton_headers";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={HEADERS}/inference.proto");
    let descriptors = protox::compile(["inference.proto"], [HEADERS])?;
    let generator = tonic_prost_build::configure().build_server(false).build_transport(false);
    Ok(generator.compile_fds(descriptors)?)
}
