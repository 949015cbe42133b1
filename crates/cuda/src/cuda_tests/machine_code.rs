//! Reads the machine code that ships, with the `cuobjdump` beside `$NVCC`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use super::*;

fn architectures(dtype: Dtype) -> &'static [usize] {
    if dtype == Dtype::F16 { &[75, 80, 89, 90, 120] } else { &[80, 89, 90, 120] }
}

/// Each kernel's part of the output, with its architecture and its name.
fn dump(dtype: Dtype, flags: &[&str]) -> Vec<(usize, String, String)> {
    let file = tempfile::Builder::new().suffix(".fatbin").tempfile().unwrap();
    std::fs::write(&file, step::queue::fatbin(dtype)).unwrap();
    let nvcc = std::env::var("NVCC").expect("NVCC is set");
    let tools = Path::new(&nvcc).parent().unwrap();
    let mut command = Command::new(tools.join("cuobjdump"));
    let output = command.env("PATH", tools).args(flags).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let mut kernels = Vec::new();
    for image in String::from_utf8(output.stdout).unwrap().split("arch = sm_").skip(1) {
        let architecture = image.lines().next().unwrap().parse().unwrap();
        for kernel in image.split("Function ").skip(1) {
            let (name, text) = kernel.split_once('\n').unwrap();
            kernels.push((architecture, name.trim_matches([' ', ':']).into(), text.into()));
        }
    }
    kernels
}

/// The opcodes of each loop that has at least this many of each of these, shortest first.
fn hot_loops<'a>(code: &'a str, least: &[(&str, usize)]) -> Vec<Vec<&'a str>> {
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
    let hot = bodies.filter(|body| least.iter().all(|&(opcode, n)| count(body, opcode) >= n));
    let mut hot = Vec::from_iter(hot.map(<[_]>::to_vec));
    hot.sort_by_key(Vec::len);
    hot
}

fn count(opcodes: &[&str], prefix: &str) -> usize {
    opcodes.iter().filter(|opcode| opcode.starts_with(prefix)).count()
}

#[test]
#[ignore = "needs the CUDA compiler"]
fn no_kernel_spills() {
    for dtype in [Dtype::Bf16, Dtype::F16] {
        let kernels = dump(dtype, &["--dump-resource-usage"]);
        let built: BTreeSet<_> = kernels.iter().map(|kernel| kernel.0).collect();
        assert!(built.iter().eq(architectures(dtype)), "WINGBEAT_CUDA_ARCHS must not be set");
        for (architecture, name, usage) in kernels {
            let clean = usage.contains(" STACK:0 ") && usage.contains(" LOCAL:0 ");
            assert!(clean, "{name} on sm_{architecture}: {usage}");
            // The chooser counts on this to leave room for the next kernel.
            let registers = usage.split("REG:").nth(1).and_then(|rest| rest.split(' ').next());
            let is_limited = architecture > 75 && matmul_of(&name).is_some_and(Tiling::streams);
            assert!(!is_limited || registers.unwrap().parse::<usize>().unwrap() <= 64, "{name}");
        }
    }
}

#[test]
#[ignore = "needs the CUDA compiler"]
fn the_hot_loops_have_wide_loads_and_tensor_cores() {
    let turing = dump(Dtype::F16, &["--dump-sass", "--gpu-architecture", "sm_75"]);
    let mut checked = 0;
    for (architecture, name, code) in dump(Dtype::Bf16, &["--dump-sass"]).into_iter().chain(turing)
    {
        let place = format!("{name} on sm_{architecture}");
        // The compiler may move a load through the read-only cache ahead of the wait for inputs.
        assert!(!code.contains(".CONSTANT"), "{place}");
        assert_eq!(
            code.contains("ACQBULK") && code.contains("PREEXIT"),
            architecture >= 90,
            "{place}"
        );
        // Turing takes two instructions for one `mma`, and two for one copy.
        let (mma, each, copy) = match architecture {
            75 => ("HMMA.1688.F32", 2, "STS.128"),
            _ => ("HMMA.16816.F32.BF16", 1, "LDGSTS"),
        };
        if name.starts_with("attention") {
            // With 16 or 32 queries to a warp, one pass weighs 64 keys and reads their values once.
            for &queries in if architecture == 75 { &[16][..] } else { &[16, 32] } {
                let least = [(copy, 1), ("MUFU.EX2", queries * 64 / 32), (mma, each * queries * 6)];
                let body = hot_loops(&code, &least).into_iter().next().expect(&place);
                assert_eq!(count(&body, mma), each * queries * 6, "{place}");
                assert_eq!(count(&body, "LDSM.16.MT88.4"), 64 * 128 / 256, "{place}");
                assert!(count(&body, "LDSM.16.M88.4") > 0, "{place}");
                check_copies(&body, 0, &place);
            }
            checked += 1;
        }
        let routes = name.starts_with("route").then_some(Tiling::Stream);
        let Some(tiling) = matmul_of(&name).or(routes) else { continue };
        // For one step of 64 inputs.
        let (mmas, barriers) = match tiling {
            Tiling::Narrow | Tiling::Stream => (4, 0),
            Tiling::Short => (16, 1),
            Tiling::Small => (32, 1),
            Tiling::Large => (64, 1),
            Tiling::Unsplit => (128, 1),
        };
        let loops = hot_loops(&code, &[(copy, 1), (mma, each * mmas)]);
        if architecture > 75 {
            check_specialised_loops(&name, &loops, &place);
        }
        let body = loops.into_iter().next().expect(&place);
        assert_eq!(count(&body, "BAR"), barriers, "{place}");
        // Only the two halves of a streamed step's inputs go through L1.
        check_copies(&body, if tiling.streams() && architecture > 75 { 2 } else { 0 }, &place);
        // No load from global memory goes to a register, so the loop waits for none. On Turing, the
        // copies do.
        let copies = if architecture == 75 { count(&body, "LDG.E.128") } else { 0 };
        assert_eq!(count(&body, "LDG.") + count(&body, "LD."), copies, "{place}");
        checked += usize::from(routes.is_none());
    }
    assert_eq!(
        checked,
        architectures(Dtype::F16).iter().map(|&each| hot_kernels(each)).sum::<usize>()
    );
}

/// Quantised decoding is bound by the instructions that one record takes.
fn check_specialised_loops(kernel: &str, loops: &[Vec<&str>], place: &str) {
    let limits: &[usize] = match kernel {
        // Two loops are for 4 bits, and three for 5 and 6.
        "stream_planes_bf16" => &[150, 150, 200, 200, 200],
        "stream_bytes_bf16" => &[200, 220],
        _ => &[],
    };
    let lengths = Vec::from_iter(loops.iter().map(Vec::len));
    let within = lengths.iter().zip(limits).filter(|(length, limit)| length <= limit);
    assert_eq!(within.count(), limits.len(), "{place} has loops of {lengths:?} instructions");
}

/// Every asynchronous copy moves 16 bytes, and all but `cached` of them bypass L1.
fn check_copies(body: &[&str], cached: usize, place: &str) {
    let copies = body.iter().filter(|opcode| opcode.starts_with("LDGSTS"));
    assert!(copies.clone().all(|opcode| opcode.contains(".128")), "{place}");
    assert_eq!(copies.filter(|opcode| !opcode.contains("BYPASS")).count(), cached, "{place}");
}
