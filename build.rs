//! Picks the portable code under a sanitizer, which `cfg` cannot do on stable Rust.
//!
//! Sanitizers see neither inline assembly nor `mremap`. When one thread's block moves to an address
//! that another's has left, ThreadSanitizer takes the two for one, and reports a race.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let sanitizers = std::env::var("CARGO_CFG_SANITIZE").unwrap_or_default();
    if sanitizers.split(',').any(|name| ["address", "leak", "memory", "thread"].contains(&name)) {
        println!("cargo::rustc-cfg=shardwheel_portable");
    }
}
