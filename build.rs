//! Compiles the CUDA kernels, and generates the Triton gRPC client and, under a feature, the
//! bindings to Triton's C API.

#[path = "build/cuda.rs"]
mod cuda;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    println!("cargo::rerun-if-changed=triton_headers");
    generate_grpc_client()?;
    #[cfg(feature = "regenerate-bindings")]
    generate_triton_bindings()?;
    cuda::compile_kernels()
}

fn generate_grpc_client() -> Result {
    let descriptors = protox::compile(["inference.proto"], ["triton_headers"])?;
    let generator = tonic_prost_build::configure().build_server(false).build_transport(false);
    Ok(generator.compile_fds(descriptors)?)
}

/// The output is committed, so that an ordinary build needs no libclang.
#[cfg(feature = "regenerate-bindings")]
fn generate_triton_bindings() -> Result {
    const OUTPUT: &str = "src/triton/sys/bindings.rs";
    println!("cargo::rerun-if-changed={OUTPUT}");
    let bindings = bindgen::builder()
        .header("triton_headers/tritonbackend.h")
        .allowlist_item("TRITON.*")
        .prepend_enum_name(false)
        .dynamic_library_name("Triton")
        .generate()?
        .to_string();
    // Writing the same text again would make cargo rebuild the crate.
    if std::fs::read_to_string(OUTPUT).ok().as_ref() != Some(&bindings) {
        std::fs::write(OUTPUT, bindings)?;
    }
    Ok(())
}
