package endtoend

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

const wideModel = `{"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 512, "vocab_size": 1001, "num_attention_heads": 4,
	"num_key_value_heads": 2, "head_dim": 128, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 768}`

// MOECKPT_REFLINK_DIR may name a directory on XFS or Btrfs. Without it only the fallback is certain to be tried.
func TestReflinkWritesTheSameBytesSharedOrCopied(t *testing.T) {
	dir, sharing := t.TempDir(), os.Getenv("MOECKPT_REFLINK_DIR")
	if sharing != "" {
		dir = must.Get(os.MkdirTemp(sharing, "reflink")) //nolint:usetesting // It must lie on that file system.
		t.Cleanup(func() { os.RemoveAll(dir) })
	}
	src, config, quick := filepath.Join(dir, "hf"), filepath.Join(dir, "config.json"), moeckpt.RunOptions{NoSync: true}
	must.OK(t, os.WriteFile(config, []byte(wideModel), 0o644))
	must.Get(moeckpt.Synth(t.Context(), src, moeckpt.SynthOptions{Like: config, RunOptions: quick}))

	var manifests []string
	for _, dst := range []string{filepath.Join(dir, "beside"), filepath.Join(t.TempDir(), "elsewhere")} {
		options := moeckpt.ConvertOptions{To: "megatron-dist", Dialect: layouts.Dialect{Reflink: true}, RunOptions: quick}
		summary := must.Get(moeckpt.Convert(t.Context(), src, dst, options))
		switch copied := strings.Count(strings.Join(summary.Warnings, "\n"), "cannot be shared"); {
		case copied > 1, copied == 1 && sharing != "" && filepath.Dir(dst) == dir:
			t.Errorf("warnings: %q", summary.Warnings)
		case copied == 0 && summary.Shared < summary.Bytes*9/10:
			t.Errorf("%d of %d bytes are shared", summary.Shared, summary.Bytes)
		}
		if report := must.Get(moeckpt.Diff(t.Context(), src, dst, moeckpt.OpenOptions{})); !report.OK() {
			t.Errorf("%+v", report.Findings)
		}
		if report := must.Get(moeckpt.Check(t.Context(), dst, nil)); len(report.Problems) > 0 {
			t.Errorf("%+v", report)
		}
		manifests = append(manifests, string(must.Get(os.ReadFile(filepath.Join(dst, "moeckpt.json")))))
	}
	if manifests[0] != manifests[1] {
		t.Error("the two outputs have different checksums")
	}
	_, err := moeckpt.Convert(t.Context(), src, filepath.Join(dir, "torch"), moeckpt.ConvertOptions{To: "megatron", Dialect: layouts.Dialect{Reflink: true}})
	if err == nil || !strings.Contains(err.Error(), "--reflink does not apply") {
		t.Errorf("to megatron: %v", err)
	}
}
