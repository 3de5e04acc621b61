//! Sets `shardwheel_loom`, so that the library takes its `sys::sync` module from this package.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=shardwheel_loom");
}
