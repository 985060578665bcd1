package endtoend

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// sideBySide runs parts at once. None finishes writing before all have begun.
func sideBySide(t *testing.T, src, dst string, o moeckpt.ConvertOptions, parts int) ([]*moeckpt.Summary, error) {
	summaries, errs := make([]*moeckpt.Summary, parts), make([]error, parts)
	var begun, ended sync.WaitGroup
	begun.Add(parts)
	for i := range parts {
		o, arrive := o, sync.OnceFunc(begun.Done)
		o.Verify, o.Part, o.Progress = true, fmt.Sprintf("%d/%d", i, parts), func(stage string, _, _ int64) {
			if stage != "checking" {
				arrive()
				begun.Wait()
			}
		}
		ended.Go(func() {
			defer arrive()
			summaries[i], errs[i] = moeckpt.Convert(t.Context(), src, dst, o)
		})
	}
	ended.Wait()
	return summaries, errors.Join(errs...)
}

func TestSharedVerificationCountsWhatOneProcessDoes(t *testing.T) {
	startS3(t)
	withState := to("megatron-dist", layouts.Grid{EP: 2})
	withState.WithOptimizer = true
	modules := to("popxl-2d", layouts.Grid{TP: 2, TP2: 2})
	for _, c := range []struct {
		fixture, dst string
		o            moeckpt.ConvertOptions
	}{
		{"trained/qwen3_moe-torch_dist-ep2", "", withState}, {"hf/bloom", "", modules}, {"hf/qwen3_moe", s3Out, to("megatron", layouts.Grid{TP: 2})},
	} {
		src := fixtures.Path(t, c.fixture)
		c.o.Verify = true
		_, whole, err := tryConvert(t, src, c.o)
		must.OK(t, err)
		summaries, err := sideBySide(t, src, cmp.Or(c.dst, filepath.Join(t.TempDir(), "out")), c.o, 3)
		must.OK(t, err)
		var reports []*verify.Report
		for i, s := range summaries {
			if !slices.Equal(s.Verified, []int{i}) || s.Published != (s.Verification != nil) {
				t.Errorf("%s: part %d verified %v; published: %v", c.fixture, i, s.Verified, s.Published)
			}
			if s.Published {
				reports = append(reports, s.Verification)
			}
		}
		counts := func(r *verify.Report) string {
			return fmt.Sprint(r.Tensors, r.Optimizer, len(r.Modules), len(r.Checks), r.NotShown)
		}
		if len(reports) != 1 || counts(reports[0]) != counts(whole.Verification) {
			t.Fatalf("%s: %d parts published, with\n%s\nwant\n%s", c.fixture, len(reports), text(reports[0]), text(whole.Verification))
		}
	}
}

// flip changes a bit of a parameter in an output that is staged, and returns where.
func flip(t *testing.T, twin, staged string, param model.Param) (file, name string) {
	whole := must.Get(moeckpt.Open(t.Context(), twin, moeckpt.OpenOptions{}))
	defer whole.Close()
	view := shard.Views(whole.Model.Values[param.String()])[0]
	file = filepath.Join(staged, strings.TrimPrefix(view.File.Name(), twin))
	data := must.Get(os.ReadFile(file))
	data[view.Offset] ^= 1
	must.OK(t, os.WriteFile(file, data, 0o666))
	return file, view.Name
}

func TestAFaultInAnyShareStopsPublishing(t *testing.T) {
	src, o := fixtures.Path(t, "hf/qwen3_moe"), to("hf", noGrid) // Part 0 has all the weights.
	twin := convert(t, src, o)
	for share, param := range []model.Param{{Role: model.Embedding}, {Role: model.Down, Layer: 2, Expert: 5}, {Role: model.Head}} {
		dst, o := filepath.Join(t.TempDir(), "out"), o
		o.Verify = true
		for _, o.Part = range []string{"0/3", "1/3"} {
			must.Get(moeckpt.Convert(t.Context(), src, dst, o))
		}
		file, name := flip(t, twin, filepath.Join(dst+store.BesideStaging, store.DataDir), param)
		o.Part = "2/3"
		summary, err := moeckpt.Convert(t.Context(), src, dst, o)
		if wantKind(t, err, moeckpt.ErrDifferent); store.Exists(dst) {
			t.Fatal("the output was published")
		}
		report := summary.Verification
		failed := slices.DeleteFunc(slices.Clone(report.Shares), func(s verify.ShareResult) bool { return s.Passed })
		if f := report.Findings[0]; f.Param != param.String() || f.File != file || f.Tensor != name || len(failed) != 1 || failed[0].Index != share {
			t.Errorf("%v: the shares %v failed:\n%s", param, failed, text(report))
		}
	}
}
