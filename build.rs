//! Under the feature `regenerate-bindings`, generates the bindings to Triton's C API.

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn main() -> Result {
    println!("cargo::rerun-if-changed=triton_headers");
    #[cfg(feature = "regenerate-bindings")]
    generate_triton_bindings()?;
    Ok(())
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
