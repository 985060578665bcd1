package endtoend

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/s3"
	"github.com/moeckpt/moeckpt/internal/store/s3/s3test"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/layouts"
)

const s3Out = s3test.Bucket + "/out"

type s3World struct {
	*s3test.Server
	storetest.Network
}

// startS3 makes parts so small that a fixture's files have several.
func startS3(t *testing.T) *s3World {
	w := new(s3World)
	w.Server = s3test.Start(t, w.Wrap)
	w.LeastPart = 24 << 10
	w.newProcess()
	return w
}

func (w *s3World) newProcess() {
	s := &s3.Store{PartBytes: int64(w.LeastPart)}
	s.Retrier.Sleep = func(time.Duration) {}
	store.Register("s3", s)
}

func (w *s3World) wantOutput(t *testing.T, want map[string]string) {
	t.Helper()
	if !maps.Equal(want, storetest.Contents(s3Out)) || store.Exists(s3Out+"/"+store.InsideStaging) {
		t.Fatal("the objects are not the local output, or the staging is left")
	}
}

func TestS3GivesTheLocalBytes(t *testing.T) {
	w, local, src := startS3(t), fixtures.Path(t, "hf/qwen2_moe"), s3test.Bucket+"/model"
	for name, contents := range tree(t, local) {
		must.OK(t, storetest.Put(src+"/"+name, contents))
	}
	for layout, grid := range map[string]layouts.Grid{"hf-fused": {}, "megatron": {TP: 2, EP: 2}, "mindspeed": {}, "megatron-dist": {}, "nanotron": {}} {
		o := to(layout, grid)
		o.AllowLossy = layout == "nanotron"
		want := tree(t, convert(t, local, o))
		// Each replaces the output before it.
		o.Verify, o.Overwrite = layout == "hf-fused" || layout == "megatron", true
		for _, o.Part = range []string{"1/2", "0/2"} {
			if summary := must.Get(moeckpt.Convert(t.Context(), src, s3Out, o)); summary.Published != (o.Part == "0/2") {
				t.Fatalf("%s: part %s: published is %v", layout, o.Part, summary.Published)
			}
		}
		w.wantOutput(t, want)
		if checked := must.Get(moeckpt.Check(t.Context(), s3Out, nil)); len(checked.Problems) > 0 || w.Uploads() > 0 {
			t.Errorf("%s: %d uploads are left, or %+v", layout, w.Uploads(), checked)
		}
	}

	o := to("hf", noGrid)
	o.Overwrite = true
	must.OK(t, storetest.Put(s3Out+"/notes.txt", "mine"))
	_, err := moeckpt.Convert(t.Context(), src, s3Out, o)
	wantKind(t, err, moeckpt.ErrExists)
	o.Progress = onceWriting(func() { must.OK(t, storetest.Put(src+"/config.json", "{}")) })
	_, err = moeckpt.Convert(t.Context(), src, s3Out+"2", o)
	if wantKind(t, err, moeckpt.ErrSourceChanged); w.Uploads() > 0 || store.Exists(s3Out+"2") {
		t.Error("the run left something behind")
	}
}

func TestS3ResumesAfterKills(t *testing.T) {
	w, src, random := startS3(t), fixtures.Path(t, "hf/qwen3_moe"), rand.New(rand.NewPCG(1, 2))
	for _, c := range []struct {
		marker string
		o      moeckpt.ConvertOptions
	}{{"latest_checkpointed_iteration.txt", to("megatron", layouts.Grid{TP: 2})}, {"model.safetensors", to("hf", noGrid)}} {
		want, o := tree(t, convert(t, src, c.o)), c.o
		o.NoSync, o.Resume = false, true
		w.Requests.Store(0)
		must.Get(moeckpt.Convert(t.Context(), src, s3Out, o))
		for _, at := range random.Perm(int(w.Requests.Load()))[:6] {
			w.Remove("")
			w.newProcess()
			w.Requests.Store(0)
			w.Inject(func(answer http.ResponseWriter, r *http.Request, server http.Handler) {
				if w.Requests.Load() > int64(at) {
					panic(http.ErrAbortHandler)
				}
				server.ServeHTTP(answer, r)
			})
			_, _ = moeckpt.Convert(t.Context(), src, s3Out, o) // A kill while it tidies up is no error.
			w.Inject(nil)
			w.Advance(time.Minute)
			w.newProcess()
			if got := storetest.Contents(s3Out); got[c.marker] != "" && !maps.Equal(got, want) {
				t.Fatalf("killed at request %d, the output looks finished", at)
			}
			must.Get(moeckpt.Convert(t.Context(), src, s3Out, o))
			w.wantOutput(t, want)
		}
		w.Remove("")
		w.newProcess()
	}
}

func TestS3ResumesFromUploadedParts(t *testing.T) {
	w, src, o := startS3(t), fixtures.Path(t, "hf/qwen3_moe"), to("megatron-dist", noGrid)
	want := tree(t, convert(t, src, o))
	o.NoSync, o.Resume = false, true
	var parts, allowed atomic.Int64
	w.Inject(func(answer http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.URL.Query().Has("partNumber") && parts.Add(1) > allowed.Load() {
			answer.WriteHeader(http.StatusForbidden)
		} else {
			server.ServeHTTP(answer, r)
		}
	})
	run := func(most int64) (sent int64, err error) {
		parts.Store(0)
		allowed.Store(most)
		_, err = moeckpt.Convert(t.Context(), src, s3Out, o)
		return parts.Load(), err
	}
	all := must.Get(run(1000))
	w.Remove("")
	w.newProcess()
	_, err := run(all / 2)
	must.Fail(t, err, "access is denied")
	if rest := must.Get(run(1000)); all < 4 || rest != all-all/2 {
		t.Errorf("of %d parts, %d were sent after half were stored", all, rest)
	}
	w.wantOutput(t, want)
}

func TestS3MustKnowOfVerificationFromTheStart(t *testing.T) {
	startS3(t)
	src, o := fixtures.Path(t, "hf/qwen3_moe"), to("hf", noGrid)
	o.Part = "0/2"
	must.Get(moeckpt.Convert(t.Context(), src, s3Out, o))
	o.Part, o.Verify = "1/2", true
	_, err := moeckpt.Convert(t.Context(), src, s3Out, o)
	must.Fail(t, err, "was begun without --verify")
}

func TestS3ShowsNoMarkerIfVerificationFails(t *testing.T) {
	w, src, o := startS3(t), fixtures.Path(t, "hf/qwen3_moe"), to("hf", noGrid)
	// The server takes the weights, but does not give them back.
	w.Inject(func(answer http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/data/model.safetensors") && r.Header.Get("Range") != "" {
			answer.WriteHeader(http.StatusForbidden)
		} else {
			server.ServeHTTP(answer, r)
		}
	})
	o.Verify = true
	_, err := moeckpt.Convert(t.Context(), src, s3Out, o)
	if must.Fail(t, err, "cannot be read back"); len(storetest.Contents(s3Out)) > 0 {
		t.Error("a file is to be seen")
	}
	w.Inject(nil)
	o = to("megatron", noGrid)
	want := tree(t, convert(t, src, o))
	o.Overwrite = true
	must.Get(moeckpt.Convert(t.Context(), src, s3Out, o))
	w.wantOutput(t, want)
}

func TestS3HoldsTrainersCheckpointsAndTheirState(t *testing.T) {
	w := startS3(t)
	withState, rules, quantised := to("megatron-dist", layouts.Grid{EP: 1}), to("docs/examples/qwen3-moe.yaml", layouts.Grid{TP: 2, EP: 2}), to("hf", noGrid)
	withState.WithOptimizer, quantised.Quantize = true, "fp8-channel"
	fromFSDP := to("hf", noGrid)
	fromFSDP.Config = fixtures.Path(t, "fsdp/qwen3_moe-accelerate-hf")
	for i, c := range []struct {
		fixture string
		options moeckpt.ConvertOptions
	}{
		{"trained/qwen3_moe-torch_dist-ep2", withState}, {"hf/qwen3_moe", to("bridge", noGrid)}, {"hf/qwen3_moe", rules},
		{"hf/qwen3_moe", quantised}, {"fsdp/qwen3_moe-accelerate", fromFSDP},
	} {
		local, src, o := fixtures.Path(t, c.fixture), fmt.Sprint(s3test.Bucket, "/source", i), c.options
		for name, contents := range tree(t, local) {
			must.OK(t, storetest.Put(src+"/"+name, contents))
		}
		want := tree(t, convert(t, local, o))
		o.Verify, o.Overwrite = true, true
		must.Get(moeckpt.Convert(t.Context(), src, s3Out, o))
		w.wantOutput(t, want)
	}
}
