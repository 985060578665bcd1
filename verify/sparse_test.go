package verify_test

import (
	"encoding/binary"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

const v32, glm, v4 = "sparse/hf/deepseek_v32", "sparse/hf/glm_moe_dsa", "sparse/hf/deepseek_v4"

// inShares changes the last rank's share of each block of one layer, and what lies around the layers.
type inShares struct {
	verify.MTPRanks
	layer  int
	change func(verify.Share)
}

func (r inShares) Layer(i int) (verify.Layer, error) {
	layer, err := r.MTPRanks.Layer(i)
	for _, ranks := range layer.Blocks {
		if i == r.layer {
			r.change(ranks[len(ranks)-1])
		}
	}
	return layer, err
}

func (r inShares) Outer() (verify.Outer, error) {
	outer, err := r.MTPRanks.Outer()
	r.change(outer.Collapse)
	return outer, err
}

func (r inShares) MTP(i int) (verify.MTP, error) {
	mtp, err := r.MTPRanks.MTP(i)
	r.change(mtp.Ranks[0])
	return mtp, err
}

func withShares(s *verify.Subject, layer int, change func(verify.Share)) *verify.Subject {
	return &verify.Subject{Name: "faulty", Model: s.Model, Ranks: inShares{s.Ranks.(verify.MTPRanks), layer, change}}
}

func inRole(role model.Role, change func(verify.Weight) verify.Weight) func(verify.Share) {
	return func(s verify.Share) {
		if !s[role].Absent() {
			s[role] = change(s[role])
		}
	}
}

func exchanged(a, b model.Role) func(verify.Share) {
	return func(s verify.Share) { s[a], s[b] = s[b], s[a] }
}

func firstRowsSwapped(w verify.Weight) verify.Weight { return swapped(w, 0, 0) }
func lastZeroed(w verify.Weight) verify.Weight {
	return rewritten(w, func(v []float32) { v[len(v)-1] = 0 })
}

func halvesSwapped(axis int) func(verify.Weight) verify.Weight {
	return func(w verify.Weight) verify.Weight {
		return verify.Join(axis, w.Chunk(axis, 1, 2), w.Chunk(axis, 0, 2))
	}
}

// The input is 3 tokens: shorter than every top-k and every pool, so that no indexer or compressor reaches an output.
func TestFaultsInIdleIndexersAndCompressorsAreLocated(t *testing.T) {
	correct := map[string]*verify.Subject{
		v32: converted(t, v32, to("megatron", layouts.Grid{TP: 2})),
		glm: converted(t, glm, to("megatron-dist", layouts.Grid{})),
		v4:  converted(t, v4, to("megatron", layouts.Grid{PP: 2, EP: 2})),
	}
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		o := verify.Options{Checks: forwardChecks, Device: on(device), Tokens: 3}
		for twin, b := range correct {
			wantOK(t, run(t, fixture(t, twin), b, o))
		}
		for _, f := range []struct {
			twin         string
			layer        int
			plant        func(verify.Share)
			place, cause string
		}{
			{v32, 1, inRole(model.IndexerKey, firstRowsSwapped), "layer 1 indexer", "replicas disagree"},
			{glm, 2, inRole(model.IndexerQuery, lastZeroed), "layer 2 indexer", "the indexer query differs in 1 of 144 rows"},
			{glm, 0, inRole(model.IndexerHeadWeights, firstRowsSwapped), "layer 0 indexer", "rows of the indexer head weights are out of order"},
			{glm, 4, exchanged(model.IndexerKeyNorm, model.IndexerKeyNormBias), "layer 4 indexer", "the indexer key norm"},
			{glm, 1, inRole(model.KVUp, firstRowsSwapped), "layer 1 attention", "rows of the kv up are out of order"},
			{v4, 1, exchanged(model.CompressorValue, model.CompressorGate), "layer 1 compressor", "the compressor value differs"},
			{v4, 1, inRole(model.CompressorValue, firstRowsSwapped), "layer 1 compressor", "rows of the compressor value are out of order"},
			{v4, 1, inRole(model.CompressorBias, halvesSwapped(1)), "layer 1 compressor", "columns of the compressor bias are out of order"},
			{v4, 2, inRole(model.CompressorBias, lastZeroed), "layer 2 compressor", "the compressor bias differs in 1 of 128 rows: 127"},
			{v4, 1, inRole(model.IndexerCompressorGate, halvesSwapped(0)), "layer 1 indexer", "rows of the indexer compressor gate are out of order"},
			{v4, 0, inRole(model.GroupOutput, halvesSwapped(0)), "layer 0 attention", "rows of the group output are out of order"},
			{v4, 2, inRole(model.AttentionSinks, firstRowsSwapped), "layer 2 attention", "rows of the attention sinks are out of order"},
			{v4, 1, inRole(model.MixerHyperScale, firstRowsSwapped), "layer 1 attention hyper-connection", "rows of the attention hyper-connection scale are out of order"},
			{v4, 2, inRole(model.MLPHyperWeight, lastZeroed), "layer 2 moe hyper-connection", "the mlp hyper-connection weight differs in 1 of 15 rows: 14"},
			{v4, -1, inRole(model.CollapseBias, firstRowsSwapped), "collapse", "rows of the collapse bias are out of order"},
			{v4, -1, exchanged(model.MTPEmbeddingProjection, model.MTPHiddenProjection), "layer 3 mtp projection", "the mtp embedding projection differs"},
			{v4, -1, inRole(model.MTPCollapseWeight, firstRowsSwapped), "layer 3 collapse", "rows of the mtp collapse weight are out of order"},
		} {
			report := run(t, fixture(t, f.twin), withShares(correct[f.twin], f.layer, f.plant), o)
			if report.OK() {
				t.Errorf("not caught: %s, %s", f.place, f.cause)
			} else if first := report.Findings[0]; first.Place() != f.place || !strings.HasPrefix(first.Cause, f.cause) ||
				slices.ContainsFunc(report.Findings[1:], func(other verify.Finding) bool { return other.Layer != nil }) {
				t.Errorf("want %q, %q and no other block; got:\n%s", f.place, f.cause, text(t, report))
			}
		}
	})
}

func TestNaNInAnIdleIndexerFails(t *testing.T) {
	spoilt := withShares(fixture(t, glm), 2, inRole(model.IndexerKey, func(w verify.Weight) verify.Weight {
		return rewritten(w, func(v []float32) { v[0] = float32(math.NaN()) })
	}))
	wantText(t, run(t, spoilt, nil, verify.Options{Tokens: 3}), false, "layer 2 indexer: NaN or infinity")
}

func withExpertOfToken(token, expert int) func(verify.Share) {
	return inRole(model.HashTable, func(w verify.Weight) verify.Weight {
		block := must.Get(shard.Load(w, tensor.I64))
		binary.LittleEndian.PutUint64(block.Data[8*token*w.Len(1):], uint64(expert))
		return verify.FromValue(shard.Constant(block))
	})
}

func TestEveryRowOfAHashTableIsChecked(t *testing.T) {
	a := fixture(t, v4)
	table := must.Get(shard.Load(a.Model.Values["layer 0 hash table"], tensor.I64))
	other := (int(table.Data[8*52*3]) + 1) % 10
	o := verify.Options{Checks: []verify.Check{verify.CheckMoE}, Tokens: 1}
	wantText(t, run(t, a, withShares(a, 0, withExpertOfToken(52, other)), o), false, "layer 0 moe, router: the hash table gives 1 token other experts: 52")
	_, err := verify.Run(t.Context(), a, withShares(a, 0, withExpertOfToken(7, 10)), o)
	must.Fail(t, err, "sends token 7 to expert 10; there are 10")
}

func TestSparseModelsMatchTheirRecordings(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, twin := range []string{v32, glm, v4} {
			o := verify.Options{Device: on(device), Expect: recordingOf(t, twin)}
			wantText(t, run(t, fixture(t, twin), nil, o), true, "recorded logits error", "recorded mtp logits error")
			wantText(t, run(t, reconfigured(t, twin, keys{"index_topk": 6}), nil, o), false, "recorded logits")
		}
	})
}

// Without the logits check a dump has no token ids, and the hash layer takes its experts from topk_ids.
func TestDumpsOfSeveralStreamsAreReadBack(t *testing.T) {
	a := fixture(t, v4)
	for _, checks := range [][]verify.Check{forwardChecks, {verify.CheckMoE}} {
		dump := filepath.Join(t.TempDir(), "dump.safetensors")
		wantOK(t, run(t, a, nil, verify.Options{Checks: checks, Dump: dump}))
		wantOK(t, run(t, a, nil, verify.Options{Checks: checks, Expect: dump}))
	}
}

func TestADeviceWithoutSparseOperationsIsRefused(t *testing.T) {
	plain := struct{ kernels.Device }{cpu.New(1)}
	for _, twin := range []string{glm, v4} {
		_, err := verify.Run(t.Context(), fixture(t, twin), nil, verify.Options{Device: on(plain), Tokens: 3})
		must.Fail(t, err, "kernels.SparseDevice")
	}
}

func TestARecordingSettlesAnIndexersTies(t *testing.T) {
	a := open(t, synth(t, editedConfig(t, v32, keys{"num_nextn_predict_layers": 0}), 1, 1), "")
	own := filepath.Join(t.TempDir(), "own.safetensors")
	wantOK(t, run(t, a, nil, verify.Options{Dump: own}))
	rec, keyless := must.Get(recording.Read(own)), filepath.Join(t.TempDir(), "keyless.safetensors")
	clear(rec.Keys)
	must.OK(t, rec.Write(keyless))

	silent := withShares(a, 0, inRole(model.IndexerHeadWeights, func(w verify.Weight) verify.Weight { return rewritten(w, scaled(0)) }))
	wantOK(t, run(t, silent, nil, verify.Options{Expect: own})) // all its keys tie
	wantText(t, run(t, silent, nil, verify.Options{Expect: keyless}), false, "recorded")

	negated := withShares(a, 0, inRole(model.IndexerHeadWeights, func(w verify.Weight) verify.Weight { return rewritten(w, scaled(-1)) }))
	wantText(t, run(t, negated, nil, verify.Options{Expect: own}), false, "recorded")
}
