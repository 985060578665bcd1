package endtoend

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/tensor"
)

// synthesised returns an output of moeckpt whose files have the same sizes and times whatever the seed.
func synthesised(t *testing.T, seed uint64) string {
	t.Helper()
	dir, then := filepath.Join(t.TempDir(), "model"), time.Unix(1e9, 0)
	must.Get(moeckpt.Synth(t.Context(), dir, moeckpt.SynthOptions{Like: "tiny", Seed: seed, RunOptions: moeckpt.RunOptions{NoSync: true}}))
	for name := range tree(t, dir) {
		must.OK(t, os.Chtimes(filepath.Join(dir, name), then, then))
	}
	return dir
}

// rewriteQuietly edits a file in place, and keeps its modification time as cp -p does.
func rewriteQuietly(t *testing.T, path string, edit func(data []byte)) {
	t.Helper()
	data, then := must.Get(os.ReadFile(path)), must.Get(os.Stat(path)).ModTime()
	edit(data)
	must.OK(t, errors.Join(os.WriteFile(path, data, 0o666), os.Chtimes(path, then, then)))
}

func flipLastByte(data []byte) { data[len(data)-1] ^= 1 }

func wantKind(t *testing.T, err, kind error) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got %v, want an error of the kind %q", err, kind)
	}
}

// onceWriting returns a Progress that calls do when the writing begins.
func onceWriting(do func()) moeckpt.Progress {
	once := sync.OnceFunc(do)
	return func(string, int64, int64) { once() }
}

func TestSourceIsNeverReplacedUnderAnotherName(t *testing.T) {
	for name, alias := range map[string]func(t *testing.T, src, link string) string{
		"linked working directory": func(t *testing.T, _, link string) string { t.Chdir(link); return "../model" },
		"link and dots":            func(_ *testing.T, _, link string) string { return link + "/../model" },
		"inside":                   func(t *testing.T, _, link string) string { t.Chdir(link); return "../model/new" },
		"mount":                    func(t *testing.T, src, _ string) string { return storetest.Mount(t, src) },
		"hard links": func(t *testing.T, src, _ string) string {
			dir := t.TempDir()
			for name := range tree(t, src) {
				must.OK(t, os.Link(filepath.Join(src, name), filepath.Join(dir, name)))
			}
			return dir
		},
	} {
		t.Run(name, func(t *testing.T) {
			src, link := synthesised(t, 1), filepath.Join(t.TempDir(), "link")
			must.OK(t, errors.Join(os.Mkdir(src+"-work", 0o777), os.Symlink(src+"-work", link)))
			before, o := tree(t, src), to("hf-fused", noGrid)
			o.Overwrite = true
			_, err := moeckpt.Convert(t.Context(), src, alias(t, src, link), o)
			if must.Fail(t, err, "the source"); !maps.Equal(before, tree(t, src)) {
				t.Error("the source has changed")
			}
		})
	}
}

func TestDotsAfterALinkLeadWhereTheSystemGoes(t *testing.T) {
	src, decoy := synthesised(t, 1), synthesised(t, 2)
	must.OK(t, errors.Join(os.WriteFile(src+"/tokenizer.json", []byte("{}"), 0o666), os.Mkdir(src+"-work", 0o777), os.Symlink(src+"-work", decoy+"-link")))
	up := decoy + "-link/../"
	must.Get(moeckpt.Convert(t.Context(), up+"model", up+"out", to("hf", noGrid)))
	wantSameWeights(t, src, filepath.Dir(src)+"/out", nil)
	must.Get(moeckpt.Check(t.Context(), up+"out", nil))

	o := to("hf", noGrid)
	o.Config = up + "model"
	if tree(t, convert(t, convert(t, decoy, to("megatron", noGrid)), o))["tokenizer.json"] == "" {
		t.Error("--config led elsewhere")
	}
}

func TestSourceThatChangesDuringARunIsRefused(t *testing.T) {
	megatron := convert(t, fixtures.Path(t, "hf/qwen3_moe"), to("megatron", noGrid))
	for _, name := range []string{"model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json", "generation_config.json"} {
		for _, how := range []string{"rewritten", "replaced", "given with --config", "behind a mount"} {
			t.Run(name+" "+how, func(t *testing.T) {
				src, o := fixtures.Copy(t, "hf/qwen3_moe"), to("hf-fused", noGrid)
				path := filepath.Join(src, name)
				o.Progress = onceWriting(func() {
					if then := must.Get(os.Stat(path)).ModTime(); how == "replaced" {
						must.OK(t, errors.Join(os.WriteFile(path+"~", must.Get(os.ReadFile(path)), 0o666), os.Chtimes(path+"~", then, then), os.Rename(path+"~", path)))
					}
					rewriteQuietly(t, path, flipLastByte)
				})
				switch how {
				case "given with --config":
					src, o.Config = megatron, src
				case "behind a mount":
					src = storetest.Mount(t, src, "-o", "attr_timeout=600")
				}
				dst, _, err := tryConvert(t, src, o)
				wantKind(t, err, moeckpt.ErrSourceChanged)
				must.Fail(t, err, name)
				_, err = os.Stat(dst)
				wantKind(t, err, fs.ErrNotExist)
			})
		}
	}
}

func TestChmodDuringARunCostsOnlyAResume(t *testing.T) {
	src, o := synthesised(t, 1), to("hf", noGrid)
	o.Progress = onceWriting(func() { must.OK(t, os.Chmod(src+"/model.safetensors", 0o400)) })
	dst, _, err := tryConvert(t, src, o)
	wantKind(t, err, moeckpt.ErrSourceChanged)
	must.OK(t, os.Rename(src, src+"-moved"))
	o.Resume = true
	if summary := must.Get(moeckpt.Convert(t.Context(), src+"-moved", dst, o)); summary.Written != 0 {
		t.Errorf("%d bytes were written again", summary.Written)
	}
	wantSameWeights(t, src+"-moved", dst, nil)
}

func TestProcessesMustReadTheSameModel(t *testing.T) {
	first, other, twin := synthesised(t, 1), synthesised(t, 2), synthesised(t, 1)
	o := to("megatron", layouts.Grid{EP: 2})
	want := tree(t, convert(t, first, o))
	for _, parts := range [][2]string{{"0/2", "1/2"}, {"", ""}} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		dst, o := filepath.Join(t.TempDir(), "out"), o
		if o.Part = parts[0]; o.Part == "" {
			o.Progress = onceWriting(cancel)
		}
		_, _ = moeckpt.Convert(ctx, first, dst, o)
		o.Part, o.Resume = parts[1], true
		_, err := moeckpt.Convert(t.Context(), other, dst, o)
		wantKind(t, err, moeckpt.ErrSourceChanged)
		if must.Get(moeckpt.Convert(t.Context(), twin, dst, o)); !maps.Equal(want, tree(t, dst)) {
			t.Error("a copy of the source gave other bytes")
		}
	}
}

func TestOnlyWhatWeWroteIsOverwritten(t *testing.T) {
	src := synthesised(t, 1)
	for _, name := range []string{"model.safetensors", "config.json"} {
		dst := convert(t, src, to("hf", noGrid))
		rewriteQuietly(t, filepath.Join(dst, name), flipLastByte)
		before := tree(t, dst)
		for _, run := range []moeckpt.RunOptions{{Overwrite: true}, {Overwrite: true, DryRun: true}, {Overwrite: true, Part: "0/1"}, {Resume: true}} {
			_, err := moeckpt.Convert(t.Context(), src, dst, moeckpt.ConvertOptions{To: "hf", RunOptions: run})
			wantKind(t, err, moeckpt.ErrExists)
			if must.Fail(t, err, name); !maps.Equal(before, tree(t, dst)) {
				t.Errorf("%+v changed the destination", run)
			}
		}
	}
}

func TestOverwriteFromInsideTheDestination(t *testing.T) {
	src, o := synthesised(t, 1), to("megatron", layouts.Grid{EP: 2})
	want := tree(t, convert(t, src, o))
	o.Overwrite = true
	for inside, path := range map[string]string{".": ".", "release": "..", "release/mp_rank_00": "../../../out"} {
		t.Run(path, func(t *testing.T) {
			dst := convert(t, src, to("megatron", noGrid))
			t.Chdir(filepath.Join(dst, inside))
			if must.Get(moeckpt.Convert(t.Context(), src, path, o)); !maps.Equal(want, tree(t, dst)) {
				t.Error("the destination is not just the new output")
			}
		})
	}
}

func TestReadOnlyOutputIsLeftWhole(t *testing.T) {
	src, o := synthesised(t, 1), to("megatron", noGrid)
	o.Overwrite = true
	for _, name := range []string{"release", "release/mp_rank_00"} {
		dst := convert(t, src, o)
		before, dir := tree(t, dst), filepath.Join(dst, name)
		must.OK(t, os.Chmod(dir, 0o555))
		t.Cleanup(func() { must.OK(t, os.Chmod(dir, 0o777)) })
		// Nothing is read-only for root.
		if _, err := moeckpt.Convert(t.Context(), src, dst, o); os.Geteuid() != 0 {
			must.Fail(t, err, name+" is read-only")
		} else {
			must.OK(t, err)
		}
		if !maps.Equal(before, tree(t, dst)) {
			t.Errorf("with %s read-only, the destination is not whole", name)
		}
	}
}

func TestChangedOutputWarnsAsASource(t *testing.T) {
	model := fixtures.Path(t, "hf/qwen3_moe")
	flipFirstTimestamp := func(data []byte) { data[10] ^= 1 } // of a zip, where no zip CRC covers it
	for _, c := range []struct {
		layout, file string
		edit         func([]byte)
		dtype        tensor.DType
	}{
		{"hf", "model.safetensors", flipLastByte, 0},
		{"hf-fused", "model.safetensors", flipLastByte, tensor.F8E4M3},
		{"hf", "generation_config.json", flipLastByte, 0},
		{"hf", "config.json", func(data []byte) { data[len(data)-1] = ' ' }, 0},
		{"megatron", "release/mp_rank_00/model_optim_rng.pt", flipFirstTimestamp, 0},
	} {
		src, o := convert(t, model, to(c.layout, noGrid)), to("hf", noGrid)
		var told []string
		o.DType, o.Warn = c.dtype, func(warning string) { told = append(told, warning) }
		for _, changed := range []bool{false, true} {
			if told = nil; changed {
				rewriteQuietly(t, filepath.Join(src, c.file), c.edit)
			}
			_, summary, err := tryConvert(t, src, o)
			must.OK(t, err)
			about := slices.DeleteFunc(slices.Clone(told), func(w string) bool { return !strings.Contains(w, "checksum") })
			if !slices.Equal(told, summary.Warnings) || changed != (len(about) > 0) || changed && (len(about) > 1 || !strings.Contains(about[0], c.file)) {
				t.Errorf("%s, %s changed: %v; told %q, and the summary has %q", c.layout, c.file, changed, told, summary.Warnings)
			}
		}
	}
}

func TestTrainerMaySaveBesideTheSource(t *testing.T) {
	src := convert(t, fixtures.Path(t, "hf/qwen3_moe"), to("megatron", noGrid))
	save := func(iteration string) {
		must.OK(t, os.CopyFS(filepath.Join(src, "iter_00000"+iteration), os.DirFS(filepath.Join(src, "release"))))
		must.OK(t, os.WriteFile(filepath.Join(src, "latest_checkpointed_iteration.txt"), []byte(iteration), 0o666))
	}
	save("10")
	rewriteQuietly(t, filepath.Join(src, "release/mp_rank_00/model_optim_rng.pt"), flipLastByte)
	o := to("hf", noGrid)
	o.Progress = onceWriting(func() { save("20") })
	_, summary, err := tryConvert(t, src, o)
	if must.OK(t, err); strings.Contains(strings.Join(summary.Warnings, ""), "checksum") {
		t.Errorf("a false alarm: %q", summary.Warnings)
	}
}

func TestDestinationOnFUSE(t *testing.T) {
	src, below := fixtures.Path(t, "hf/qwen3_moe"), t.TempDir()
	dst, o := filepath.Join(storetest.Mount(t, below), "out"), to("megatron", layouts.Grid{EP: 2})
	want := tree(t, convert(t, src, o))
	o.NoSync = false
	for _, o.Overwrite = range []bool{false, true} {
		o.Verify = o.Overwrite
		must.Get(moeckpt.Convert(t.Context(), src, dst, o))
		_, err := os.Stat(below + "/out/.moeckpt.partial")
		if len(must.Get(os.ReadDir(below))) != 1 || err == nil || !maps.Equal(want, tree(t, below+"/out")) {
			t.Fatalf("with Overwrite %v, the mount holds other things than the output", o.Overwrite)
		}
	}
}

func TestErrorsHaveKinds(t *testing.T) {
	ctx, src, dst := t.Context(), synthesised(t, 1), filepath.Join(t.TempDir(), "out")
	failure := func(_ any, err error) error { return err }
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	for _, missing := range []string{filepath.Join(t.TempDir(), "missing"), "org/missing", src + "/missing/.."} {
		for call, err := range map[string]error{
			"Open":    failure(moeckpt.Open(ctx, missing, moeckpt.OpenOptions{})),
			"Inspect": failure(moeckpt.Inspect(ctx, missing, moeckpt.OpenOptions{})),
			"Config":  failure(moeckpt.Inspect(ctx, src, moeckpt.OpenOptions{Config: missing})),
			"From":    failure(moeckpt.Inspect(ctx, src, moeckpt.OpenOptions{From: missing + ".yaml"})),
			"Convert": failure(moeckpt.Convert(ctx, missing, dst, to("hf", noGrid))),
			"Reshard": failure(moeckpt.Reshard(ctx, missing, dst, to("", noGrid))),
			"Diff":    failure(moeckpt.Diff(ctx, src, missing, moeckpt.OpenOptions{})),
			"Expect":  failure(moeckpt.Verify(ctx, src, "", moeckpt.VerifyOptions{Device: "cpu", Expect: missing})),
			"Check":   failure(moeckpt.Check(ctx, missing, nil)),
			"Synth":   failure(moeckpt.Synth(ctx, dst, moeckpt.SynthOptions{Like: missing})),
		} {
			if !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s of %s: %v is not fs.ErrNotExist", call, missing, err)
			}
		}
	}

	o := to("hf", noGrid)
	o.Part, o.Progress = "0/2", onceWriting(func() { wantKind(t, failure(moeckpt.Convert(ctx, src, dst, to("hf", noGrid))), moeckpt.ErrBusy) })
	must.Get(moeckpt.Convert(ctx, src, dst, o))
	wantKind(t, failure(moeckpt.Open(ctx, dst, moeckpt.OpenOptions{})), moeckpt.ErrUnfinished)
	wantKind(t, failure(moeckpt.Convert(ctx, src, dst, to("hf", noGrid))), moeckpt.ErrUnfinished)
	wantKind(t, failure(moeckpt.Convert(ctx, src, synthesised(t, 2), to("hf", noGrid))), fs.ErrExist)
}
