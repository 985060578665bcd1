package endtoend

import (
	"io/fs"
	"maps"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/layouts"
)

// uploaded returns a fixture's path in a new object store, and that store.
func uploaded(t *testing.T, fixture string) (path string, memory *storetest.Memory) {
	memory, bucket := storetest.NewMemory()
	for name, contents := range tree(t, fixtures.Path(t, fixture)) {
		must.OK(t, storetest.Put(bucket+"/model/"+name, contents))
	}
	return bucket + "/model", memory
}

func TestObjectStoreGivesTheLocalBytes(t *testing.T) {
	local := fixtures.Path(t, "hf/qwen2_moe")
	for layout, grid := range map[string]layouts.Grid{"hf-fused": {}, "megatron": {TP: 2, EP: 2}, "megatron-dist": {}, "nanotron": {}} {
		t.Run(layout, func(t *testing.T) {
			t.Parallel()
			src, _ := uploaded(t, "hf/qwen2_moe")
			dst, o := src+"-out", to(layout, grid)
			o.AllowLossy = layout == "nanotron"
			want := convert(t, local, o)
			o.Verify, o.Part = true, "1/2"
			must.Get(moeckpt.Convert(t.Context(), src, dst, o))
			_, err := moeckpt.Inspect(t.Context(), dst, moeckpt.OpenOptions{})
			wantKind(t, err, moeckpt.ErrUnfinished)
			o.Part = "0/2"
			if summary := must.Get(moeckpt.Convert(t.Context(), src, dst, o)); !summary.Verification.OK() || !maps.Equal(tree(t, want), storetest.Contents(dst)) {
				t.Fatal("the objects are not the local output")
			}
			if checked := must.Get(moeckpt.Check(t.Context(), dst, nil)); len(checked.Problems) > 0 || store.Exists(dst+"/"+store.InsideStaging) {
				t.Errorf("the staging is left, or %+v", checked)
			}

			back := to("hf", noGrid)
			back.Config = src
			wantSameWeights(t, convert(t, want, to("hf", noGrid)), convert(t, dst, back), nil)
		})
	}
}

func TestObjectStoreKeepsTheGuards(t *testing.T) {
	src, _ := uploaded(t, "hf/qwen3_moe")
	run := func(src, dst string, o moeckpt.RunOptions) error {
		_, err := moeckpt.Convert(t.Context(), src, dst, moeckpt.ConvertOptions{To: "hf", RunOptions: o})
		return err
	}
	dst, overwrite := src+"-out", moeckpt.RunOptions{Overwrite: true}
	wantKind(t, run(src+"-missing", dst, overwrite), fs.ErrNotExist)
	must.Fail(t, run(src, src+"/../model/", overwrite), "the source")
	must.OK(t, run(src, dst, overwrite))
	must.OK(t, run(src, dst, overwrite))
	must.OK(t, storetest.Put(dst+"/config.json", "edited"))
	wantKind(t, run(src, dst, overwrite), moeckpt.ErrExists)

	config := storetest.Contents(src)["config.json"]
	rewrite := onceWriting(func() { must.OK(t, storetest.Put(src+"/config.json", config)) })
	wantKind(t, run(src, dst+"2", moeckpt.RunOptions{Progress: rewrite}), moeckpt.ErrSourceChanged)
}

func TestFailedReadsNeverGiveAWrongOutput(t *testing.T) {
	src, memory := uploaded(t, "hf/qwen3_moe")
	scheme, _, _ := strings.Cut(src, "://")
	o := to("megatron", noGrid)
	want := tree(t, convert(t, src, o))
	o.Resume = true
	failures := 0
	for at, reached := 1, true; reached; at += 1 + at/3 {
		faults := &storetest.Faults{At: at}
		store.Register(scheme, faults.Wrap(memory))
		dst, _, err := tryConvert(t, src, o)
		if reached = faults.Reached(); err != nil {
			must.Fail(t, err, "injected")
			must.Get(moeckpt.Convert(t.Context(), src, dst, o))
			failures++
		}
		if !maps.Equal(want, tree(t, dst)) {
			t.Fatalf("a fault at read %d changed the output", at)
		}
	}
	if failures < 10 {
		t.Errorf("only %d reads failed", failures)
	}
}
