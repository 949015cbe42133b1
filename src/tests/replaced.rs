//! A file that changes during a load stops it, whatever the checkpoint's format.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use wingbeat_device::DeviceSettings;
use wingbeat_model::Model;
use wingbeat_testing::{Copied, assert_fails, locate, oracle};

const CHANGED: &str = "changed while the model was loading";
const FAUXPILOT: &str = "gptj-80-fp32-2gpu";

fn open(model: &Model) -> Result<()> {
    wingbeat_cpu::open(model, &DeviceSettings::default()).map(drop)
}

/// The file is made old, so that a change to it shows even within one tick of the clock.
fn copy_with(part: &str, name: &str, file: &str) -> Copied {
    let copy = Copied::of(&oracle(part).join(name));
    File::open(copy.path(file)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    copy
}

fn rename_over(path: &Path) {
    let new = path.with_extension("new");
    fs::write(&new, fs::read(path).unwrap()).unwrap();
    fs::rename(new, path).unwrap();
}

fn write_in_place(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&[0; 4], file.metadata().unwrap().len() / 2).unwrap();
}

fn cut_short(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(8).unwrap();
}

#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn weights_are_not_read_from_a_changed_file() {
    let cases = [
        ("families", "qwen2", "model.safetensors"),
        ("families", "codegen", "pytorch_model.bin"),
        ("families", "gpt_bigcode-heads", "pytorch_model-1.bin"),
        ("fauxpilot", FAUXPILOT, "fastertransformer/1/2-gpu/model.wte.bin"),
    ];
    for (part, name, file) in cases {
        for change in [rename_over, write_in_place, cut_short] {
            let copy = copy_with(part, name, file);
            let model = locate(copy.folder()).unwrap().model().unwrap();
            open(&model).unwrap();
            change(&copy.path(file));
            assert_fails(open(&model), &[file, CHANGED]);
        }
    }
}

/// The files that were read later may belong with the new one.
#[test]
#[ignore = "needs Python: run scripts/test unit"]
fn a_file_that_changes_after_it_was_read_fails_the_load() {
    let cases = [
        ("families", "qwen2", "config.json"),
        ("families", "qwen2", "tokenizer.json"),
        ("families", "gpt_bigcode-heads", "pytorch_model.bin.index.json"),
        ("families", "gpt_bigcode-heads", "pytorch_model-1.bin"),
        ("fauxpilot", FAUXPILOT, "fastertransformer/config.pbtxt"),
    ];
    for (part, name, file) in cases {
        let copy = copy_with(part, name, file);
        let checkpoint = locate(copy.folder()).unwrap();
        checkpoint.tokenizer_fingerprint();
        checkpoint.load(|model| open(&model)).unwrap();
        let loaded = checkpoint.load(|model| open(&model).map(|()| rename_over(&copy.path(file))));
        assert_fails(loaded, &[file, CHANGED]);
    }
}
