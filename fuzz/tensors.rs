#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| wingbeat::fuzzing::tensors::run(input));
