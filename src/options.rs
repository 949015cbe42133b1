//! The settings that the command line, the environment and a Triton config have in common.

use clap::Args;

use crate::device::{self, Gpus, Kind, Quantization, Seat};
use crate::model::{Dtype, Model};
use crate::model_list;

/// `None` stands for `auto`. The alias keeps clap from reading it as an absent flag.
pub type Auto<T> = Option<T>;

#[derive(Args, Clone, Debug, PartialEq)]
pub struct EngineOptions {
    /// A Hugging Face hub id, a folder or a GGUF, with NAME= before it to rename it; serve and init take several [default: Qwen/Qwen2.5-Coder-1.5B on a GPU, 0.5B on a CPU]
    #[arg(long, env = "WINGBEAT_MODEL", value_name = "[NAME=]SOURCE")]
    pub model: Option<String>,
    /// Where to compute; auto takes a GPU if there is one, and cuda:0,1 or cuda:all shares the layers among several
    #[arg(long, env = "WINGBEAT_DEVICE", value_name = "auto|cpu|cuda[:N,...]", default_value = "auto", value_parser = parse_device)]
    pub device: Auto<Kind>,
    /// The type of the KV cache and of unquantised weights; auto keeps a 16-bit checkpoint's own, but a CPU rounds most to int8
    #[arg(long, env = "WINGBEAT_DTYPE", value_name = "auto|bf16|f16|f32", default_value = "auto", value_parser = parse_dtype)]
    pub dtype: Auto<Dtype>,
    /// Round the weights to integers at load: less memory, faster decoding
    #[arg(long, env = "WINGBEAT_QUANTIZE", value_name = "int8|int4", value_parser = parse_quantization)]
    pub quantize: Option<Quantization>,
    /// CPU threads [default: one per physical core]
    #[arg(long, env = "WINGBEAT_THREADS", value_name = "N", value_parser = count(1, 1024))]
    pub threads: Option<usize>,
    /// Memory for cached keys and values, such as 512MiB [default: from the memory that is free]
    #[arg(long, env = "WINGBEAT_KV_CACHE_SIZE", value_name = "SIZE", value_parser = parse_size)]
    pub kv_cache_size: Option<usize>,
    /// The part of the device's free memory for the weights and a cache of the default size [default: all; with several models, by their weights]
    #[arg(long, env = "WINGBEAT_MEMORY_SHARE", value_name = "PERCENT", value_parser = count(1, 100))]
    pub memory_share: Option<usize>,
    /// The most tokens in one step; fewer keep streams smoother beside a long prompt [default: by device]
    #[arg(long, env = "WINGBEAT_MAX_BATCH_TOKENS", value_name = "N", value_parser = count(1, 16_384))]
    pub max_batch_tokens: Option<usize>,
    /// The most requests that may be waiting or running
    #[arg(long, env = "WINGBEAT_MAX_REQUESTS", value_name = "N", default_value = "2048", value_parser = count(1, 1 << 20))]
    pub max_requests: usize,
    /// Compute every prompt from its start; answers stay the same
    #[arg(long, env = "WINGBEAT_NO_PREFIX_CACHE", value_parser = clap::builder::BoolishValueParser::new())]
    pub no_prefix_cache: bool,
    /// Never draft tokens ahead; answers stay the same
    #[arg(long, env = "WINGBEAT_NO_SPECULATION", value_parser = clap::builder::BoolishValueParser::new())]
    pub no_speculation: bool,
}

impl EngineOptions {
    pub fn device(&self) -> Kind {
        // Only the CPU computes in f32, and not every GPU does in bf16.
        let best = || match self.dtype {
            Some(Dtype::F32) => Kind::Cpu,
            Some(dtype) if !Kind::best().computes_in(dtype) => Kind::Cpu,
            _ => Kind::best(),
        };
        self.device.unwrap_or_else(best)
    }

    pub fn device_settings(&self, kind: Kind, model: &Model) -> device::DeviceSettings {
        let usual = || device::quantize::usual(kind, model).filter(|_| self.dtype.is_none());
        device::DeviceSettings {
            dtype: self.dtype,
            quantization: self.quantize.or_else(usual),
            threads: self.threads,
            cache_bytes: self.kv_cache_size,
            max_rows: self.max_batch_tokens,
            seat: Seat::at(kind, self.memory_share),
        }
    }

    /// Where the model comes from. Of a list, it is the first.
    pub fn source(&self) -> &str {
        self.listed().map_or_else(
            || match self.device() {
                Kind::Cpu => "Qwen/Qwen2.5-Coder-0.5B",
                Kind::Cuda(_) => "Qwen/Qwen2.5-Coder-1.5B",
            },
            |(_, source)| source,
        )
    }

    /// The name that it was given, if any.
    pub fn name(&self) -> Option<&str> {
        self.listed()?.0
    }

    fn listed(&self) -> Option<(Option<&str>, &str)> {
        Some(model_list::name_and_source(model_list::split(self.model.as_deref()?)[0]))
    }
}

fn count(low: u64, high: u64) -> clap::builder::RangedU64ValueParser<usize> {
    (low..=high).into()
}

pub fn parse_device(text: &str) -> Result<Auto<Kind>, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        "cpu" => Ok(Some(Kind::Cpu)),
        "cuda" => Ok(Some(Kind::Cuda(Gpus::one(0)))),
        "cuda:all" => Ok(Some(Kind::Cuda(Gpus::All))),
        other => {
            let index = |text: &str| text.trim().trim_start_matches("cuda:").parse().ok();
            let list = other.strip_prefix("cuda:");
            let indices: Option<Vec<_>> =
                list.and_then(|list| list.split(',').map(index).collect());
            let indices = indices
                .ok_or("use auto, cpu, cuda, cuda:N, a list such as cuda:0,1, or cuda:all")?;
            let gpus = Gpus::of(&indices).ok_or(format!("name at most {} GPUs", Gpus::MOST))?;
            Ok(Some(Kind::Cuda(gpus)))
        }
    }
}

fn parse_dtype(text: &str) -> Result<Auto<Dtype>, String> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        "bf16" | "bfloat16" => Ok(Some(Dtype::Bf16)),
        "f16" | "fp16" | "float16" => Ok(Some(Dtype::F16)),
        "f32" | "fp32" | "float32" => Ok(Some(Dtype::F32)),
        _ => Err("use auto, bf16, f16 or f32".into()),
    }
}

fn parse_quantization(text: &str) -> Result<Quantization, String> {
    match text.to_ascii_lowercase().as_str() {
        "int8" => Ok(Quantization::Int8),
        "int4" => Ok(Quantization::Int4),
        _ => Err("use int8 or int4".into()),
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: Option<u64> = match unit {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some(unit)) if number > 0.0 => Ok((number * unit as f64) as usize),
        _ => Err("use a size above zero, such as 512MiB or 1.5GiB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_may_be_a_list_of_gpus() {
        let shown = |text| match parse_device(text) {
            Ok(Some(Kind::Cuda(gpus))) => gpus.to_string(),
            other => format!("{other:?}"),
        };
        for (text, meaning) in [
            ("cuda", "cuda:0"),
            ("CUDA:3", "cuda:3"),
            ("cuda:2, 0,0", "cuda:2,0,0"),
            ("cuda:0,cuda:1", "cuda:0,1"),
            ("cuda:all", "cuda:all"),
        ] {
            assert_eq!(shown(text), meaning);
        }
        for bad in ["cuda:", "cuda:0,", "cuda:0,-1", "cuda:0;1", "0,1", "cuda:0,all", "gpu"] {
            assert!(shown(bad).contains("such as cuda:0,1"), "{bad}");
        }
        assert!(
            parse_device(&format!("cuda:0{}", ",0".repeat(16))).unwrap_err().contains("at most 16")
        );
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        assert_eq!(parse_size("512MiB"), Ok(512 << 20));
        assert_eq!(parse_size(" 1.5 gib"), Ok(3 << 29));
        assert_eq!(parse_size("2GB"), Ok(2_000_000_000));
        assert_eq!(parse_size("4096"), Ok(4096));
        for bad in ["", "MiB", "-1G", "0", "12 pages", "nan"] {
            assert!(parse_size(bad).is_err(), "{bad:?}");
        }
    }
}
