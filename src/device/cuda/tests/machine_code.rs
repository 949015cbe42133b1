//! Reads the machine code that ships, with the `cuobjdump` beside `$NVCC`.

use std::path::Path;
use std::process::Command;

use super::*;

const ARCHITECTURES: [usize; 4] = [80, 89, 90, 120];

/// Each kernel's part of the output, with its architecture and its name.
fn dump(dtype: Dtype, what: &str) -> Vec<(usize, String, String)> {
    let file = tempfile::Builder::new().suffix(".fatbin").tempfile().unwrap();
    std::fs::write(&file, queue::fatbin(dtype)).unwrap();
    let nvcc = std::env::var("NVCC").expect("NVCC is set");
    let tools = Path::new(&nvcc).parent().unwrap();
    let mut command = Command::new(tools.join("cuobjdump"));
    let output = command.env("PATH", tools).arg(what).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut kernels = Vec::new();
    for image in String::from_utf8(output.stdout).unwrap().split("arch = sm_").skip(1) {
        let architecture = image.lines().next().unwrap().parse().unwrap();
        for kernel in image.split("Function ").skip(1) {
            let (name, text) = kernel.split_once('\n').unwrap();
            kernels.push((architecture, name.trim_matches([' ', ':']).into(), text.into()));
        }
    }
    let mut architectures: Vec<_> = kernels.iter().map(|kernel| kernel.0).collect();
    architectures.sort();
    architectures.dedup();
    assert_eq!(architectures, ARCHITECTURES, "WINGBEAT_CUDA_ARCHS must not be set");
    kernels
}

/// The opcodes of the shortest loop that both fetches and multiplies.
fn hot_loop(code: &str) -> Vec<&str> {
    let hexadecimal = |text: &str| usize::from_str_radix(text, 16).ok();
    let (mut opcodes, mut loops) = (Vec::new(), Vec::new());
    for (address, instruction) in code.lines().filter_map(|line| line.split_once("*/")) {
        let Some(address) = hexadecimal(address.trim_start_matches([' ', '/', '*'])) else {
            continue;
        };
        let instruction = instruction.split(';').next().unwrap();
        let mut words = instruction.split_whitespace().filter(|word| !word.starts_with('@'));
        opcodes.push(words.next().unwrap());
        let target = words.next_back().and_then(|word| hexadecimal(word.strip_prefix("0x")?));
        if let Some(target) = target.filter(|&to| instruction.contains("BRA") && to < address) {
            loops.push(target / 16..opcodes.len());
        }
    }
    let bodies = loops.into_iter().map(|range| &opcodes[range]);
    let hot = bodies.filter(|body| count(body, "HMMA") > 0 && count(body, "LDGSTS") > 0);
    hot.min_by_key(|body| body.len()).expect("a loop has both").to_vec()
}

fn count(opcodes: &[&str], prefix: &str) -> usize {
    opcodes.iter().filter(|opcode| opcode.starts_with(prefix)).count()
}

#[test]
#[ignore = "needs the CUDA compiler"]
fn no_kernel_spills() {
    for dtype in [Dtype::Bf16, Dtype::F16] {
        for (architecture, name, usage) in dump(dtype, "--dump-resource-usage") {
            let clean = usage.contains(" STACK:0 ") && usage.contains(" LOCAL:0 ");
            assert!(clean, "{name} on sm_{architecture}: {usage}");
        }
    }
}

#[test]
#[ignore = "needs the CUDA compiler"]
fn the_hot_loops_have_wide_loads_and_tensor_cores() {
    let mut checked = 0;
    for (architecture, name, code) in dump(Dtype::Bf16, "--dump-sass") {
        let place = format!("{name} on sm_{architecture}");
        // The compiler may move a load through the read-only cache ahead of the wait for inputs.
        assert!(!code.contains(".CONSTANT"), "{place}");
        assert_eq!(
            code.contains("ACQBULK") && code.contains("PREEXIT"),
            architecture >= 90,
            "{place}"
        );

        let tiling = matmul_of(&name);
        if tiling.is_none() && !name.starts_with("attention") {
            continue;
        }
        let body = hot_loop(&code);
        let fetches: Vec<_> = body.iter().filter(|opcode| opcode.starts_with("LDGSTS")).collect();
        assert!(fetches.iter().all(|opcode| opcode.contains(".128")), "{place}");
        // Only the two halves of a streamed step's inputs go through L1.
        let cached = fetches.iter().filter(|opcode| !opcode.contains("BYPASS")).count();
        assert_eq!(cached, if tiling.is_some_and(Tiling::streams) { 2 } else { 0 }, "{place}");
        // For one step of 64 inputs, or one page.
        let (mmas, barriers) = match tiling {
            Some(Tiling::Narrow | Tiling::Stream) => (4, 0),
            Some(Tiling::Short) => (16, 1),
            Some(Tiling::Small) => (32, 1),
            Some(Tiling::Large) => (64, 1),
            Some(Tiling::Unsplit) => (128, 1),
            None => (36, 1),
        };
        assert!(count(&body, "HMMA.16816.F32.BF16") >= mmas, "{place}");
        assert_eq!(count(&body, "BAR"), barriers, "{place}");
        if tiling.is_none() {
            assert!(
                count(&body, "LDSM.16.M88.4") > 0 && count(&body, "LDSM.16.MT88.4") > 0,
                "{place}"
            );
        } else {
            assert_eq!(count(&body, "LDG.") + count(&body, "LD."), 0, "{place}");
        }
        checked += 1;
    }
    assert_eq!(checked, ARCHITECTURES.len() * hot_kernels());
}
