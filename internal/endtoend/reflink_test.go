package endtoend

import (
	"context"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/layouts"
)

// wideModel has 4.5 MB, in matrices that are long enough to share. No fixture has such.
const wideModel = `{"model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 256, "vocab_size": 1001, "num_attention_heads": 2,
	"num_key_value_heads": 2, "head_dim": 128, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}`

func synthWide(t *testing.T, dst string, o moeckpt.SynthOptions) string {
	t.Helper()
	o.Like, o.NoSync = filepath.Join(t.TempDir(), "config.json"), true
	must.OK(t, os.WriteFile(o.Like, []byte(wideModel), 0o644))
	must.Get(moeckpt.Synth(t.Context(), dst, o))
	return dst
}

func reflinkTo(layout string, grid layouts.Grid) moeckpt.ConvertOptions {
	o := to(layout, grid)
	o.Dialect.Reflink, o.NoSync = true, true
	return o
}

func copyWarnings(s *moeckpt.Summary) int {
	return strings.Count(strings.Join(s.Warnings, "\n"), "cannot be shared")
}

func freeSpace(t *testing.T, dir string) int64 {
	t.Helper()
	var disk unix.Statfs_t
	must.OK(t, unix.Statfs(dir, &disk))
	return int64(disk.Bavail) * int64(disk.Bsize) //nolint:unconvert // The type differs between systems.
}

func TestReflinkCopiesWhereItCannotShare(t *testing.T) {
	w, src := startS3(t), synthWide(t, filepath.Join(t.TempDir(), "hf"), moeckpt.SynthOptions{})
	o := reflinkTo("megatron-dist", noGrid)
	local := convert(t, src, o)
	if report := must.Get(moeckpt.Diff(t.Context(), src, local, moeckpt.OpenOptions{})); !report.OK() {
		t.Errorf("%+v", report.Findings)
	}
	if summary := must.Get(moeckpt.Convert(t.Context(), src, s3Out, o)); copyWarnings(summary) != 1 || summary.Shared != 0 {
		t.Errorf("%d bytes are shared with a bucket; warnings: %q", summary.Shared, summary.Warnings)
	}
	w.wantOutput(t, tree(t, local))

	if _, _, err := tryConvert(t, src, reflinkTo("megatron", noGrid)); err == nil || !strings.Contains(err.Error(), "--reflink does not apply") {
		t.Errorf("to megatron: %v", err)
	}
}

func TestReflinkOnXFS(t *testing.T) {
	xfs := storetest.XFS(t)
	hf := synthWide(t, filepath.Join(xfs, "hf"), moeckpt.SynthOptions{})
	trained := synthWide(t, filepath.Join(xfs, "trained"), moeckpt.SynthOptions{WithOptimizer: true, Dialect: layouts.Dialect{OptimizerForm: "buckets"}})
	ranks := synthWide(t, filepath.Join(xfs, "ranks"), moeckpt.SynthOptions{To: "megatron", Grid: layouts.Grid{TP: 2}})
	toDist, withState := reflinkTo("megatron-dist", noGrid), reflinkTo("megatron-dist", layouts.Grid{EP: 2})
	withState.WithOptimizer, withState.Dialect.OptimizerForm = true, "named"

	for name, c := range map[string]struct {
		src string
		o   moeckpt.ConvertOptions
		// percent is the most new space that the output may take.
		percent int64
	}{
		"import":  {hf, toDist, 25},
		"bridge":  {hf, reflinkTo("bridge", layouts.Grid{TP: 2}), 25},
		"reshard": {trained, withState, 25},
		"joined":  {ranks, toDist, 50}, // A third of each expert is joined from columns.
	} {
		t.Run(name, func(t *testing.T) {
			dst, dry, free := filepath.Join(xfs, name), c.o, freeSpace(t, xfs)
			dry.DryRun = true
			planned := must.Get(moeckpt.Convert(t.Context(), c.src, dst, dry))
			shared := must.Get(moeckpt.Convert(t.Context(), c.src, dst, c.o))
			if taken := free - freeSpace(t, xfs); taken > shared.Bytes*c.percent/100 || copyWarnings(shared) > 0 {
				t.Errorf("%d bytes took %d of new space; warnings: %q", shared.Bytes, taken, shared.Warnings)
			}
			if off := shared.Shared - planned.Shared; max(off, -off) > shared.Bytes/50 {
				t.Errorf("%d bytes are shared, but the dry run said %d", shared.Shared, planned.Shared)
			}
			elsewhere, copied, err := tryConvert(t, c.src, c.o)
			if must.OK(t, err); copyWarnings(copied) != 1 || copied.Shared != 0 {
				t.Errorf("%d bytes are shared between file systems; warnings: %q", copied.Shared, copied.Warnings)
			}
			if !maps.Equal(tree(t, dst), tree(t, elsewhere)) {
				t.Error("the shared output differs from the copied one")
			}
		})
	}

	want := tree(t, convert(t, hf, toDist))
	t.Run("stopped, resumed, in parts and verified", func(t *testing.T) {
		dst, o := filepath.Join(xfs, "parts"), toDist
		ctx, cancel := context.WithCancel(t.Context())
		o.Part, o.NoSync, o.Jobs, o.Progress = "0/2", false, 1, onceWriting(cancel)
		o.Verify = true
		if _, err := moeckpt.Convert(ctx, hf, dst, o); !errors.Is(err, context.Canceled) {
			t.Fatalf("the run was not stopped: %v", err)
		}
		o.Resume, o.Progress = true, nil
		first := must.Get(moeckpt.Convert(t.Context(), hf, dst, o))
		o.Part = "1/2"
		last := must.Get(moeckpt.Convert(t.Context(), hf, dst, o))
		if !maps.Equal(tree(t, dst), want) {
			t.Error("the output differs")
		}
		if shared := first.Shared + last.Shared; shared == 0 || !last.Verification.OK() {
			t.Errorf("%d bytes are shared\n%s", shared, text(last.Verification))
		}
	})

	t.Run("little space", func(t *testing.T) {
		foreign := synthWide(t, filepath.Join(t.TempDir(), "hf"), moeckpt.SynthOptions{})
		must.OK(t, exec.Command("fallocate", "--length", strconv.FormatInt(freeSpace(t, xfs)-3<<20, 10), filepath.Join(xfs, "ballast")).Run())
		dst := filepath.Join(xfs, "tight")
		for src, o := range map[string]moeckpt.ConvertOptions{hf: to("megatron-dist", noGrid), foreign: toDist} {
			if _, err := moeckpt.Convert(t.Context(), src, dst, o); err == nil || !strings.Contains(err.Error(), "but its file system has") || store.Exists(dst) {
				t.Errorf("copying %s: %v", src, err)
			}
		}
		must.Get(moeckpt.Convert(t.Context(), hf, dst, toDist))
		if !maps.Equal(tree(t, dst), want) {
			t.Error("the output differs")
		}
	})
}
