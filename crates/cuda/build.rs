//! Compiles `kernels/` into one fatbin for each 16-bit type. Without `nvcc` both are empty.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const TYPES: [&str; 2] = ["bf16", "f16"];
const ARCHITECTURES: &str = "75,80,89,90";
/// The RTX 50 series, and the first `nvcc` that knows it.
const NEWEST_ARCHITECTURE: (u32, u32) = (120, 12_080);
const OLDEST_NVCC: u32 = 12;

fn main() -> Result {
    println!("cargo::rerun-if-changed=../../kernels");
    // The sources are named from the repository's root, which is how nvcc's errors then show them.
    env::set_current_dir("../..")?;
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=WINGBEAT_CUDA_ARCHS");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let nvcc = Nvcc::find()?;
    let list =
        env::var("WINGBEAT_CUDA_ARCHS").unwrap_or_else(|_| match (&nvcc, NEWEST_ARCHITECTURE) {
            (Some(nvcc), (newest, since)) if nvcc.release >= since => {
                format!("{ARCHITECTURES},{newest}")
            }
            _ => ARCHITECTURES.into(),
        });
    println!("cargo::rustc-env=WINGBEAT_BUILT_ARCHS={list}");
    let Some(nvcc) = nvcc else {
        println!("cargo::rustc-env=WINGBEAT_BUILT_CUDA=0");
        return TYPES.iter().try_for_each(|name| Ok(fs::write(out.join(fatbin(name)), [])?));
    };
    println!("cargo::rustc-env=WINGBEAT_BUILT_CUDA={}", nvcc.release);

    // Above `OUT_DIR`, so that clippy, the tests and every set of features share it.
    let flags = [flags(&list, TYPES[0])?, flags(&list, TYPES[1])?];
    let cache = out.join("../../../kernels").join(fingerprint(&nvcc, &flags)?);
    if !cache.exists() {
        nvcc.compile(&flags, &cache)?;
    }
    for name in TYPES {
        fs::copy(cache.join(fatbin(name)), out.join(fatbin(name)))?;
    }
    Ok(())
}

struct Nvcc {
    program: String,
    version: String,
    /// As the driver counts: 12080 for CUDA 12.8.
    release: u32,
}

impl Nvcc {
    /// `$NVCC`, which may be empty for none, or else the one on the path.
    fn find() -> std::result::Result<Option<Self>, String> {
        let named = env::var("NVCC").ok();
        let program = named.clone().unwrap_or_else(|| "nvcc".into());
        let version = match Command::new(&program).arg("--version").output() {
            Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
            Err(_) if named.is_none() || program.is_empty() => return Ok(None),
            Err(error) => return Err(format!("cannot run NVCC={program}: {error}")),
        };
        let release = version.split_once("release ").map_or("", |(_, rest)| rest);
        let mut numbers = release.split(['.', ',']).map_while(|part| part.parse::<u32>().ok());
        let (major, minor) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
        if major < OLDEST_NVCC {
            println!("cargo::warning={program} is older than CUDA {OLDEST_NVCC}: no GPU support");
            return Ok(None);
        }
        Ok(Some(Self { program, version, release: 1000 * major + 10 * minor }))
    }

    fn compile(&self, flags: &[Vec<String>], folder: &Path) -> Result {
        let draft = folder.with_extension("draft");
        fs::create_dir_all(&draft)?;
        let mut running = Vec::new();
        for (name, flags) in TYPES.into_iter().zip(flags) {
            let mut command = Command::new(&self.program);
            running.push(command.args(flags).arg("-o").arg(draft.join(fatbin(name))).spawn()?);
        }
        for mut compiler in running {
            if !compiler.wait()?.success() {
                return Err("nvcc failed; to build for the CPU alone, set NVCC to nothing".into());
            }
        }
        Ok(fs::rename(draft, folder)?)
    }
}

fn fatbin(name: &str) -> String {
    format!("{name}.fatbin")
}

/// Machine code for each architecture, and PTX for any other from sm_90 on. Older PTX would not
/// wait for the kernel before it, on GPUs where kernels overlap.
fn flags(list: &str, dtype: &str) -> std::result::Result<Vec<String>, String> {
    let mut flags: Vec<String> =
        ["kernels/module.cu", "--options-file", "kernels/nvcc-options"].map(Into::into).into();
    flags.push(format!("-DWINGBEAT_F16={}", u8::from(dtype == "f16")));
    for name in list.split(',') {
        let number = name.trim().parse::<u32>().ok().filter(|&number| number >= 75);
        let number = number.ok_or("WINGBEAT_CUDA_ARCHS must be a list such as 80,89,120")?;
        // The source has only three variants, and each costs a run of the front end.
        let variant = match number {
            // Turing has no bf16.
            ..80 if dtype == "bf16" => continue,
            ..80 => 75,
            80..90 => 80,
            _ => 90,
        };
        flags.push(format!("--generate-code=arch=compute_{variant},code=sm_{number}"));
    }
    flags.push("--generate-code=arch=compute_90,code=compute_90".into());
    Ok(flags)
}

fn fingerprint(nvcc: &Nvcc, flags: &[Vec<String>]) -> std::io::Result<String> {
    let sources = fs::read_dir("kernels")?.map(|entry| fs::read(entry?.path()));
    let mut sources = sources.collect::<std::io::Result<Vec<_>>>()?;
    sources.sort();
    let mut hasher = DefaultHasher::new();
    (&nvcc.version, flags, sources).hash(&mut hasher);
    Ok(format!("{:016x}", hasher.finish()))
}
