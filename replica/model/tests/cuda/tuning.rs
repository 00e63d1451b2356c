//! By the emulator's made-up costs, the fastest method is `matvec8` up to 8 tokens,
//! `cublasLt-narrow` at 16 and `cublasLt-wide` above. The defaults are `matvec8`, `matvec16` and
//! `cublasLt-first`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use plimsoll_model::config::ModelConfig;
use plimsoll_model::{EncoderInput, LoadedModel, ModelOptions, TensorStore};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    Card, EMULATOR, GpuAndCpu, config, is_in_own_process, launches, on, scored, set_variable,
    tables, text,
};

const FASTEST: [&str; 3] = ["matvec8", "cublasLt-narrow", "cublasLt-wide"];
const DEFAULTS: [&str; 3] = ["matvec8", "matvec16", "cublasLt-first"];

fn options() -> ModelOptions {
    ModelOptions { max_step_tokens: Some(32), max_sequences: Some(17), ..on(Card::Hopper) }
}

fn model_config() -> ModelConfig {
    config(json!({"attention_bias": true, "num_hidden_layers": 1}))
}

/// Turns tuning on, with a cache that holds only the kernels that other tests have compiled.
fn new_cache() -> TempDir {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("plimsoll/kernels");
    fs::create_dir_all(&folder).unwrap();
    for entry in fs::read_dir(Path::new(EMULATOR).join("plimsoll/kernels")).into_iter().flatten() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    set_variable("XDG_CACHE_HOME", home.path());
    set_variable("PLIMSOLL_CUDA_DEBUG", "");
    home
}

fn choices_file(home: &TempDir) -> PathBuf {
    let entries = fs::read_dir(home.path().join("plimsoll/kernels")).unwrap();
    let mut paths = entries.map(|entry| entry.unwrap().path());
    paths.find(|path| path.file_name().unwrap().to_str().unwrap().starts_with("tuning")).unwrap()
}

fn has_timed() -> bool {
    launches().iter().any(|(name, _)| name == "timed")
}

/// The kernels that have done projections since the last look.
fn methods_used() -> String {
    let names = launches().into_iter().map(|(name, _)| name);
    let methods: BTreeSet<_> =
        names.filter(|name| name.starts_with("matvec") || name.starts_with("cublasLt")).collect();
    Vec::from_iter(methods).join(" ")
}

struct TunedStart {
    has_timed: bool,
    /// In steps of 3, 16 and 17 decodes, which have matched the CPU's.
    methods: [String; 3],
}

fn start() -> TunedStart {
    launches();
    let mut pair = GpuAndCpu::random(&model_config(), &options());
    let (has_timed, tokens, tables) = (has_timed(), text(0, 2), tables(17, 1));
    let methods = [3, 16, 17].map(|count| {
        pair.step(&Vec::from_iter(
            tables[..count].iter().map(|table| scored(&tokens, table, 0, 1)),
        ));
        methods_used()
    });
    TunedStart { has_timed, methods }
}

/// On a busy machine tuning takes several starts, each of which times at least one of 30 shapes.
fn start_once_tuned() -> TunedStart {
    (0..=30).map(|_| start()).find(|start| !start.has_timed).expect("every start times again")
}

#[test]
fn the_fastest_methods_are_chosen_and_kept() {
    if !is_in_own_process() {
        return;
    }
    let _home = new_cache();
    assert!(start().has_timed);
    assert_eq!(start_once_tuned().methods, FASTEST);

    let without_matvec = ["cublasLt-first", FASTEST[1], FASTEST[2]];
    for (switch, methods) in
        [("no-tuning", DEFAULTS), ("sync", FASTEST), ("no-matvec", without_matvec)]
    {
        set_variable("PLIMSOLL_CUDA_DEBUG", switch);
        assert_eq!(start().methods, methods, "{switch}");
    }
}

#[test]
fn choices_that_are_stale_damaged_or_cannot_be_kept_are_timed_again() {
    if !is_in_own_process() {
        return;
    }
    let home = new_cache();
    start_once_tuned();
    let path = choices_file(&home);
    set_variable("EMULATED_CUBLASLT_VERSION", "130100");
    assert!(start().has_timed);
    set_variable("EMULATED_CUBLASLT_VERSION", "130002");

    File::options().write(true).open(&path).unwrap().set_len(100).unwrap();
    assert!(start().has_timed);

    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    assert!(start().has_timed);
}

#[test]
fn nothing_is_timed_beside_another_replica_or_under_a_switch_that_would_mislead() {
    if !is_in_own_process() {
        return;
    }
    let home = new_cache();
    set_variable("PLIMSOLL_CUDA_DEBUG", "no-overlap");
    assert!(!start().has_timed);

    set_variable("PLIMSOLL_CUDA_DEBUG", "");
    let stuck_replica = File::open(choices_file(&home)).unwrap();
    stuck_replica.lock().unwrap();
    let TunedStart { has_timed, methods } = start();
    assert!(!has_timed);
    assert_eq!(methods, DEFAULTS);
}

/// Whether this process has `path` open for writing, as a start does while it waits for the lock.
fn is_open_for_writing(path: &Path) -> bool {
    fs::read_dir("/proc/self/fd").unwrap().flatten().any(|link| {
        fs::read_link(link.path()).is_ok_and(|target| target == path)
            && link.metadata().is_ok_and(|link| !link.permissions().readonly())
    })
}

#[test]
fn a_replica_that_finishes_loading_later_keeps_to_the_choices_of_the_first() {
    if !is_in_own_process() {
        return;
    }
    let home = new_cache();
    // The choices for steps of one token stand for those of a replica that ran out of time.
    let one_token = ModelOptions { max_step_tokens: Some(1), ..options() };
    LoadedModel::from_tensors(&model_config(), &TensorStore::random(), &one_token).unwrap();
    let path = choices_file(&home).canonicalize().unwrap();
    let first_choices = fs::read(&path).unwrap();

    fs::write(&path, "").unwrap();
    let first_replica = File::open(&path).unwrap();
    first_replica.lock().unwrap();
    let later_replica = std::thread::spawn(start);
    while !is_open_for_writing(&path) && !later_replica.is_finished() {
        std::thread::sleep(Duration::from_millis(5));
    }
    fs::write(&path, first_choices).unwrap();
    drop(first_replica);
    assert!(!later_replica.join().unwrap().has_timed);
    assert!(start().has_timed, "the next start times the rest");
}

#[test]
fn an_encoder_is_tuned_too() {
    if !is_in_own_process() {
        return;
    }
    let _home = new_cache();
    let bert = config(json!({
        "architectures": ["BertModel"], "hidden_size": 64, "head_dim": 64, "num_attention_heads": 1,
        "num_key_value_heads": 1, "max_position_embeddings": 32,
    }));
    let start = |_| {
        launches();
        let model = LoadedModel::from_tensors(&bert, &TensorStore::random(), &options()).unwrap();
        (!has_timed()).then_some(model)
    };
    let Some(LoadedModel::Encoder(mut model)) = (0..=24).find_map(start) else {
        panic!("never tuned")
    };
    for (length, method) in [3, 16, 17].into_iter().zip(FASTEST) {
        let input = EncoderInput { tokens: &text(0, length), token_types: &[0; 17][..length] };
        model.encode(&[input]).unwrap();
        assert_eq!(methods_used(), method);
    }
}
