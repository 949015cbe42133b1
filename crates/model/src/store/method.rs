//! The quantisation method that `config.json` declares. The details come from each matrix's own
//! tensors.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use crate::checkpoint::config::{Config, MAX_SIZE};
use crate::tensor::coding::GROUP;

const ADVICE: &str = "use the model's AWQ, GPTQ, FP8, GGUF or unquantised checkpoint, the last \
                      with --quantize if memory is short";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Awq,
    /// The original GPTQ format stores each zero point minus 1.
    Gptq {
        zeros_less_one: bool,
    },
    /// Block-wise FP8, with the rows and columns of a block that shares one scale.
    BlockFp8([usize; 2]),
    /// This also covers FP8 with one scale per matrix, whose tensors have nearly the same names.
    CompressedTensors,
    /// Only experts are stored in this format.
    Mxfp4,
}

impl Method {
    pub fn usual_bits(self) -> usize {
        if matches!(self, Self::BlockFp8(_)) { 8 } else { 4 }
    }

    pub fn of(config: &Config) -> Result<Option<Self>> {
        // `compression_config` is compressed-tensors' older name for this section.
        let section = config.section("quantization_config")?;
        let Some(config) = section.or(config.section("compression_config")?) else {
            return Ok(None);
        };
        // Early bitsandbytes checkpoints have no `quant_method`.
        ensure!(
            !["load_in_4bit", "load_in_8bit"].iter().any(|key| config.states(key)),
            "its weights are quantised by bitsandbytes; {ADVICE}"
        );
        Ok(Some(match word(&config, "quant_method")?.as_deref() {
            Some("awq") => {
                one_of(&config, "version", &["gemm"])?;
                one_of(&config, "format", &["gemm"])?;
                let bits = config.get::<usize>("bits")?;
                ensure!(bits.is_none_or(|bits| bits == 4), config.fault("bits", ADVICE));
                check_group(&config, "group_size", config.get("group_size")?)?;
                Self::Awq
            }
            Some("gptq") => {
                let formats = ["gptq", "gptq_v2"];
                let format = one_of(&config, "checkpoint_format", &formats)?;
                let format = format.or(one_of(&config, "format", &formats)?);
                check_group(&config, "group_size", config.get("group_size")?)?;
                Self::Gptq { zeros_less_one: format.as_deref() != Some("gptq_v2") }
            }
            Some("fp8") => match config.get::<[usize; 2]>("weight_block_size")? {
                None => Self::CompressedTensors,
                Some(block) if block.iter().all(|size| (1..=MAX_SIZE).contains(size)) => {
                    Self::BlockFp8(block)
                }
                Some(_) => bail!(config.fault("weight_block_size", ADVICE)),
            },
            Some("mxfp4") => Self::Mxfp4,
            Some("compressed-tensors") => {
                check_compressed_tensors(&config)?;
                Self::CompressedTensors
            }
            _ => bail!(config.fault("quant_method", ADVICE)),
        }))
    }
}

fn word(config: &Config, key: &str) -> Result<Option<String>> {
    Ok(config.get::<String>(key)?.map(|word| word.to_lowercase()))
}

fn one_of(config: &Config, key: &str, known: &[&str]) -> Result<Option<String>> {
    let word = word(config, key)?;
    ensure!(word.as_deref().is_none_or(|word| known.contains(&word)), config.fault(key, ADVICE));
    Ok(word)
}

/// The group size is later inferred from the number of scales, which only works for a power of two.
/// -1 means a whole row.
fn check_group(config: &Config, key: &str, size: Option<i64>) -> Result<()> {
    let fits = |size: i64| size == -1 || size >= GROUP as i64 && size.count_ones() == 1;
    let problem = format!("a group must be a power of two from {GROUP} up; {ADVICE}");
    ensure!(size.is_none_or(fits), config.fault(key, problem));
    Ok(())
}

fn check_compressed_tensors(config: &Config) -> Result<()> {
    const FORMATS: [&str; 5] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
    ];
    one_of(config, "format", &FORMATS)?;
    // These rotate the activations, so the weights alone would give nonsense.
    ensure!(
        config.section("transform_config")?.is_none(),
        config.fault("transform_config", ADVICE)
    );
    let Some(groups) = config.section("config_groups")? else { return Ok(()) };
    for name in config.require::<Map<String, Value>>("config_groups")?.keys() {
        let Some(group) = groups.section(name)? else { continue };
        one_of(&group, "format", &FORMATS)?;
        let Some(weights) = group.section("weights")? else { continue };
        let is_float = word(&weights, "type")?.as_deref() == Some("float");
        ensure!(
            !is_float || weights.get("num_bits")? == Some(8),
            weights.fault("num_bits", ADVICE)
        );
        check_group(&weights, "group_size", weights.get("group_size")?)?;
        for size in weights.get::<[i64; 2]>("block_structure")?.into_iter().flatten() {
            check_group(&weights, "block_structure", Some(size))?;
        }
    }
    Ok(())
}
