//go:build linux

package main

import (
	"regexp"
	"slices"
	"strings"
)

// A benchCase is one command to measure.
type benchCase struct {
	name  string
	input *input
	// command is what follows "moeckpt", less the two paths. It runs in the workspace.
	command string
	goal
	// script is a peer in peers/ that does the same job, and its arguments less the two paths.
	script string
}

// A goal is a baseline and the least speed wanted on tmpfs, as a fraction of the baseline's.
type goal struct {
	baseline baseline
	target   float64
}

var (
	copying      = goal{cpOutput, 0.8}
	training     = goal{cpOutput, 0.7} // with the proof that master weights round to the weights
	narrowing    = goal{cpSource, 0.7}
	dequantising = goal{cpOutput, 0.6}
	encoding     = goal{cpSource, 0.5} // and merging
	transposing  = goal{cpOutput, 0.55}
	banded       = goal{cpOutput, 0.45} // transposing a matrix that is too large to take whole
	verifying    = goal{bareRead, 0.6}
	none         = goal{}
)

// toDisk replaces the target of a case that is measured against cp, under -disk.
const toDisk = 0.9

const (
	toHF        = "convert --to hf"
	toFused     = "convert --to hf-fused"
	toMegatron  = "convert --to megatron --tp 2 --pp 2 --ep 2"
	toLegacy    = toMegatron + " --experts legacy-grouped"
	toDist      = "convert --to megatron-dist"
	toNanotron  = "convert --to nanotron --tp 2 --pp 2"
	toRules     = "convert --to rules.yaml --tp 4 --ep 2"
	toFP8       = toHF + " --dtype fp8"
	toBF16      = toHF + " --dtype bf16"
	in512MiB    = " --max-memory 512MiB"
	toTP8       = "convert --to megatron --tp 8 --etp 8"
	toQuantised = toHF + in512MiB + " --quantize "
)

// The inputs of the main table. With its pair or its output, each is a job of 25 to 60 GB.
var (
	largeQwen3    = &input{model: qwen3.withLayers(20), pair: toMegatron}
	largeINT4     = &input{model: largeQwen3.model, convert: toHF + " --quantize int4", pair: toDist + " --dtype bf16"}
	largeFP8      = &input{model: deepseekV3, convert: toFP8, pair: toDist + " --dtype bf16"}
	largeMXFP4    = &input{model: gptOSS.withLayers(12), convert: toHF + " --quantize mxfp4", pair: toDist + " --dtype bf16"}
	largeScout    = &input{model: scout.withLayers(4), pair: toMegatron}
	largeDeltaNet = &input{model: qwen35, pair: "convert --to megatron --tp 2 --pp 2 --ep 4 --etp 1"}
)

var (
	fromHF       = &input{model: qwen3, pair: toHF}
	fromMegatron = &input{model: qwen3, convert: toMegatron}
	fromDist     = &input{model: qwen3, convert: toDist}
	fromLegacy   = &input{model: qwen3, convert: toLegacy}
	fromRules    = &input{model: qwen3, convert: toRules}
	fromFP8      = &input{model: qwen3, convert: toFP8}
	fromQwen2    = &input{model: qwen2}
	fromNanotron = &input{model: qwen2, convert: toNanotron}
	fromGPTOSS   = &input{model: gptOSS}
	fromMXFP4    = &input{model: gptOSS, convert: toQuantised + "mxfp4"}
	fromExperts  = &input{model: qwen3Experts, adapterRank: 32}
	fromINT4     = &input{model: qwen3Experts, convert: toQuantised + "int4"}
	fromNVFP4    = &input{model: qwen3Experts, convert: toQuantised + "nvfp4"}
	fromMXFP8    = &input{model: qwen3Experts, convert: toQuantised + "mxfp8"}
	fromScout    = &input{model: scout}
	fromBuckets  = &input{model: qwen3Short, training: "--optimizer-form buckets --tp 2 --ep 4 --etp 1"}
	fromNamed    = &input{model: qwen3Short, training: "--ep 4"}
	fromRanks    = &input{model: qwen3Short, training: "--to megatron --tp 2 --ep 8 --etp 1"}
	fromV3Flat   = &input{preset: "deepseek-v3", sparse: true, training: "--optimizer-form buckets --pp 16 --ep 64"}
	fromV3Named  = &input{preset: "deepseek-v3", sparse: true, training: "--pp 16 --ep 64"}
	fromFSDP     = &input{model: qwen3, sparse: true, fsdpRanks: 16}
	fromKimi     = &input{preset: "kimi-k2", sparse: true}
	fromTenTimes = &input{model: qwen3.with(config{"num_hidden_layers": 30}), sparse: true}
	fromMaverick = &input{model: scout.with(config{"num_local_experts": 128}), sparse: true}
)

// mainTable runs by default. Here and below, cases with one input stand together, since only the latest input is kept.
var mainTable = []benchCase{
	{"verify:qwen3", largeQwen3, "verify", verifying, ""},
	{"verify:qwen3:4096-tokens", largeQwen3, "verify --tokens 4096", goal{bareRead, 0.4}, ""},
	{"convert:verify:megatron", largeQwen3, toMegatron + " --verify", goal{withoutFlag, 1.0 / 2}, ""},
	{"convert:verify:dist", largeQwen3, toDist + " --verify", goal{withoutFlag, 1.0 / 2}, ""},
	{"convert:fp8", largeQwen3, toFP8, goal{cpSource, 1 / 1.3}, ""},
	{"convert:tp8", largeQwen3, toTP8, goal{bareCopy, 0.85}, ""},
	{"verify:int4", largeINT4, "verify", verifying, ""},
	{"verify:deepseek-v3:fp8", largeFP8, "verify", verifying, ""},
	{"verify:gpt-oss:mxfp4", largeMXFP4, "verify", verifying, ""},
	{"verify:delta-net", largeDeltaNet, "verify", verifying, ""},
	{"verify:scout", largeScout, "verify", verifying, ""},
	{"convert:scout", largeScout, toMegatron, goal{cpOutput, 0.6}, ""},
}

var otherCases = []benchCase{
	{"hf:verify", fromHF, "verify", none, "transformers_logits.py"},
	{"hf:hf", fromHF, toHF, copying, ""},
	{"hf:hf-fused", fromHF, toFused, copying, "transformers_fused.py"},
	{"hf:megatron", fromHF, toMegatron, copying, "torch_megatron.py --tp 2 --pp 2 --ep 2"},
	{"hf:dist", fromHF, toDist, copying, ""},
	{"reflink:hf:dist", fromHF, toDist + " --reflink", goal{withoutFlag, 2}, ""},
	{"hf:rules", fromHF, toRules, copying, ""},
	{"transpose:hf:legacy", fromHF, toLegacy, transposing, ""},
	{"64MiB:hf:megatron", fromHF, toMegatron + " --max-memory 64MiB", none, ""},
	{"megatron:hf", fromMegatron, toHF, copying, ""},
	{"megatron:dist", fromMegatron, toDist, copying, ""},
	{"megatron:megatron", fromMegatron, "reshard --tp 4 --pp 1 --ep 4 --etp 1", copying, ""},
	{"dist:hf", fromDist, toHF, copying, ""},
	{"dist:megatron", fromDist, toMegatron, copying, ""},
	{"dist:dist", fromDist, toDist, copying, ""},
	{"reflink:dist:dist", fromDist, "reshard --ep 8 --reflink", goal{withoutFlag, 2}, ""},
	{"rules:hf", fromRules, toHF, copying, ""},
	{"hf:nanotron", fromQwen2, toNanotron, copying, ""},
	{"nanotron:hf", fromNanotron, toHF, copying, ""},
	{"transpose:legacy:hf", fromLegacy, toHF, transposing, ""},
	{"transpose:gpt-oss:fused", fromGPTOSS, toFused, transposing, ""},
	{"banded:scout:fused", fromScout, toFused, banded, ""},
	{"64MiB:scout:fused", fromScout, toFused + " --max-memory 64MiB", none, ""},
	{"fsdp:hf", fromFSDP, toBF16, narrowing, "torch_dcp.py"},
	{"dequantise:fp8", fromFP8, toBF16, dequantising, ""},
	{"dequantise:mxfp4", fromMXFP4, toBF16, dequantising, ""},
	{"dequantise:int4", fromINT4, toBF16 + in512MiB, dequantising, "torch_quantised.py decode"},
	{"dequantise:nvfp4", fromNVFP4, toBF16 + in512MiB, dequantising, ""},
	{"dequantise:mxfp8", fromMXFP8, toBF16 + in512MiB, dequantising, ""},
	{"quantise:fp8-channel", fromExperts, toQuantised + "fp8-channel", encoding, ""},
	{"quantise:int4", fromExperts, toQuantised + "int4", encoding, "torch_quantised.py encode"},
	{"quantise:nvfp4", fromExperts, toQuantised + "nvfp4", encoding, ""},
	{"quantise:mxfp4", fromExperts, toQuantised + "mxfp4", encoding, ""},
	{"quantise:mxfp8", fromExperts, toQuantised + "mxfp8", encoding, ""},
	{"merge:rank32", fromExperts, toHF + in512MiB + " --adapter " + adapterDir, encoding, "torch_quantised.py merge"},
	{"state:buckets:named", fromBuckets, "reshard --tp 1 --ep 8", training, ""},
	{"state:named:named", fromNamed, "reshard --ep 1", training, ""},
	{"state:named:buckets", fromNamed, "reshard --optimizer-form buckets --ep 8", training, ""},
	{"state:megatron:megatron", fromRanks, "reshard --tp 1 --ep 4", training, ""},
	{"plan:deepseek-v3:buckets", fromV3Flat, "reshard --pp 8 --ep 32 --dry-run", none, ""},
	{"plan:deepseek-v3:named", fromV3Named, "reshard --pp 8 --ep 32 --dry-run", none, ""},
	{"plan:kimi-k2:megatron", fromKimi, "convert --to megatron --tp 8 --pp 8 --ep 64 --etp 1 --dry-run", none, ""},
	{"plan:kimi-k2:dist", fromKimi, toDist + " --dry-run", none, ""},
	{"large:ten-times", fromTenTimes, toMegatron, none, ""},
	{"large:21GB-tensor", fromMaverick, toFused, none, ""},
}

func allCases() []benchCase { return slices.Concat(mainTable, otherCases) }

func casesMatching(pattern *regexp.Regexp) []benchCase {
	if pattern == nil {
		return mainTable
	}
	return slices.DeleteFunc(allCases(), func(c benchCase) bool { return !pattern.MatchString(c.name) })
}

// paths are the two that the command takes.
func (c benchCase) paths() []string {
	if c.verifies() {
		return []string{sourceDir, pairDir}
	}
	return []string{sourceDir, outputDir}
}

func (c benchCase) verifies() bool { return strings.HasPrefix(c.command, "verify") }
func (c benchCase) dryRun() bool   { return strings.Contains(c.command, "--dry-run") }
