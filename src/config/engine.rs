//! The engine's settings, which the command line and a Triton config have in common.

use std::time::Duration;

use wingbeat_device::{DeviceShare, Gpus, Kind, Quantization};
use wingbeat_model::{Dtype, Model, model_list};

use super::setting::{Form, Options, Setting, parse_number, parse_switch, parse_timeout};
use crate::startup::devices;

/// `None` stands for `auto`. The alias keeps clap from reading it as an absent flag.
pub type Auto<T> = Option<T>;

#[derive(Clone, Debug, PartialEq)]
pub struct EngineOptions {
    /// The two parts of `--model NAME=SOURCE`.
    pub name: Option<String>,
    pub source: Option<String>,
    pub device: Auto<Kind>,
    pub dtype: Auto<Dtype>,
    pub quantize: Option<Quantization>,
    pub threads: Option<usize>,
    pub kv_cache_size: Option<usize>,
    pub idle_timeout: Option<Duration>,
    pub memory_share: Option<usize>,
    pub max_batch_tokens: Option<usize>,
    pub max_requests: usize,
    pub no_prefix_cache: bool,
    pub no_speculation: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            name: None,
            source: None,
            device: None,
            dtype: None,
            quantize: None,
            threads: None,
            kv_cache_size: None,
            idle_timeout: None,
            memory_share: None,
            max_batch_tokens: None,
            max_requests: 2048,
            no_prefix_cache: false,
            no_speculation: false,
        }
    }
}

impl Options for EngineOptions {
    const SETTINGS: &'static [Setting<Self>] = &[
        Setting {
            name: "model",
            form: Form::List("[NAME=]SOURCE"),
            help: "A Hugging Face hub id, a folder or a GGUF, with NAME= before it to rename it; serve and init take several [default: Qwen/Qwen2.5-Coder-1.5B on a GPU, 0.5B on a CPU]",
            // One engine runs one model, so it takes the first of a list.
            set: |options, text| {
                let (name, source) = model_list::name_and_source(model_list::split(text)[0]);
                (options.name, options.source) = (name.map(Into::into), Some(source.into()));
                Ok(())
            },
        },
        Setting {
            name: "device",
            form: Form::Value("auto|cpu|cuda[:N,...]"),
            help: "Where to compute; auto takes a GPU if there is one, and cuda:0,1 or cuda:all shares the layers among several [default: auto]",
            set: |options, text| parse_device(text).map(|device| options.device = device),
        },
        Setting {
            name: "dtype",
            form: Form::Value("auto|bf16|f16|f32"),
            help: "The type of the KV cache and of unquantised weights; auto keeps a 16-bit checkpoint's own, but a CPU rounds the weights to int8 [default: auto]",
            set: |options, text| parse_dtype(text).map(|dtype| options.dtype = dtype),
        },
        Setting {
            name: "quantize",
            form: Form::Value("int8|int4"),
            help: "Round the weights to integers at load: less memory, faster decoding",
            set: |options, text| parse_quantization(text).map(|to| options.quantize = Some(to)),
        },
        Setting {
            name: "threads",
            form: Form::Value("N"),
            help: "CPU threads [default: one per physical core]",
            set: |options, text| parse_number(text, 1..=1024).map(|n| options.threads = Some(n)),
        },
        Setting {
            name: "kv-cache-size",
            form: Form::Value("SIZE"),
            help: "Memory for cached keys and values, such as 512MiB [default: on a CPU 2GiB, or more if the model needs it, but at most half of the free memory; on a GPU all that is free]",
            set: |options, text| parse_size(text).map(|size| options.kv_cache_size = Some(size)),
        },
        Setting {
            name: "idle-timeout",
            form: Form::Value("SECONDS"),
            help: "On a CPU, empty the KV cache and release its memory after this long with nothing to compute; 0 is never [default: 0]",
            set: |options, text| parse_timeout(text).map(|time| options.idle_timeout = time),
        },
        Setting {
            name: "memory-share",
            form: Form::Value("PERCENT"),
            help: "The part of the device's free memory for the weights and a cache of the default size [default: all; with several models, by their weights]",
            set: |options, text| {
                parse_number(text, 1..=100).map(|percent| options.memory_share = Some(percent))
            },
        },
        Setting {
            name: "max-batch-tokens",
            form: Form::Value("N"),
            help: "The most tokens in one step; fewer keep streams smoother beside a long prompt [default: by device]",
            set: |options, text| {
                parse_number(text, 1..=16_384).map(|n| options.max_batch_tokens = Some(n))
            },
        },
        Setting {
            name: "max-requests",
            form: Form::Value("N"),
            help: "The most requests that may be waiting or running [default: 2048]",
            set: |options, text| parse_number(text, 1..=1 << 20).map(|n| options.max_requests = n),
        },
        Setting {
            name: "no-prefix-cache",
            form: Form::Switch,
            help: "Compute every prompt from its start; answers stay the same",
            set: |options, text| parse_switch(text).map(|is_on| options.no_prefix_cache = is_on),
        },
        Setting {
            name: "no-speculation",
            form: Form::Switch,
            help: "Never draft tokens ahead; answers stay the same",
            set: |options, text| parse_switch(text).map(|is_on| options.no_speculation = is_on),
        },
    ];
}

impl EngineOptions {
    pub fn device(&self) -> Kind {
        // Only the CPU computes in f32, and not every GPU does in bf16.
        let best = || match self.dtype {
            Some(Dtype::F32) => Kind::Cpu,
            Some(dtype) if !devices::computes_in(devices::best(), dtype) => Kind::Cpu,
            _ => devices::best(),
        };
        self.device.unwrap_or_else(best)
    }

    pub fn device_settings(&self, kind: Kind, model: &Model) -> wingbeat_device::DeviceSettings {
        let usual =
            || wingbeat_device::quantize::usual(kind, model).filter(|_| self.dtype.is_none());
        wingbeat_device::DeviceSettings {
            dtype: self.dtype,
            quantization: self.quantize.or_else(usual),
            threads: self.threads,
            cache_bytes: self.kv_cache_size,
            max_rows: self.max_batch_tokens,
            device_share: DeviceShare::at(kind, self.memory_share),
        }
    }

    /// Where the model comes from.
    pub fn source(&self) -> &str {
        self.source.as_deref().unwrap_or_else(|| match self.device() {
            Kind::Cpu => "Qwen/Qwen2.5-Coder-0.5B",
            Kind::Cuda(_) => "Qwen/Qwen2.5-Coder-1.5B",
        })
    }

    /// The name that it was given, if any.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Each setting that has a value, as it is written in a Triton config. The struct is taken
    /// apart in full, so that adding a field without writing it is a compile error.
    pub fn parameters(&self) -> Vec<(String, String)> {
        let Self {
            name,
            source,
            device,
            dtype,
            quantize,
            threads,
            kv_cache_size,
            idle_timeout,
            memory_share,
            max_batch_tokens,
            max_requests,
            no_prefix_cache,
            no_speculation,
        } = self;
        let device = match device {
            None => "auto".into(),
            Some(Kind::Cpu) => "cpu".into(),
            Some(Kind::Cuda(gpus)) => gpus.to_string(),
        };
        let quantize = quantize.map(|quantization| match quantization {
            Quantization::Int8 => "int8".into(),
            Quantization::Int4 => "int4".into(),
        });
        let parameters = [
            ("model", source.as_ref().map(|source| model_list::entry(name.as_deref(), source))),
            ("device", Some(device)),
            ("dtype", Some(dtype.map_or("auto", Dtype::name).into())),
            ("quantize", quantize),
            ("threads", threads.map(|count| count.to_string())),
            ("kv-cache-size", kv_cache_size.map(show_size)),
            ("idle-timeout", idle_timeout.map(|time| time.as_secs().to_string())),
            ("memory-share", memory_share.map(|percent| percent.to_string())),
            ("max-batch-tokens", max_batch_tokens.map(|count| count.to_string())),
            ("max-requests", Some(max_requests.to_string())),
            ("no-prefix-cache", Some(no_prefix_cache.to_string())),
            ("no-speculation", Some(no_speculation.to_string())),
        ];
        parameters.into_iter().filter_map(|(name, text)| Some((name.into(), text?))).collect()
    }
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

fn show_size(bytes: usize) -> String {
    let units = [("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    let unit = units.into_iter().find(|&(_, size)| bytes.is_multiple_of(size));
    unit.map_or_else(|| bytes.to_string(), |(name, size)| format!("{}{name}", bytes / size))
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
