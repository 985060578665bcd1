package nanotron_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

const (
	zero1     = "optimizer/qwen2_moe-tied-nanotron-zero1-tp2-dp2"
	zero1Twin = "optimizer/qwen2_moe-tied-hf"
	adam      = "nanotron/llamoe-tp2-pp1-ep2-adam"
	firstRank = "optimizer/optimizer_pp-0-of-1_dp-0-of-2_tp-0-of-2_exp-0-of-1.pt"
)

func reshard(t *testing.T, src string, options moeckpt.ConvertOptions) (string, error) {
	dst := filepath.Join(t.TempDir(), "out")
	options.NoSync = true
	_, err := moeckpt.Reshard(t.Context(), src, dst, options)
	return dst, err
}

func diffWithOptimizer(t *testing.T, a, b string) *verify.Report {
	t.Helper()
	return must.Get(moeckpt.Verify(t.Context(), a, b, moeckpt.VerifyOptions{Checks: []verify.Check{verify.CheckTensors}, WithOptimizer: true}))
}

func openFile(t *testing.T, dir, name string) tensor.File {
	t.Helper()
	d := layouts.OpenDir(dir)
	t.Cleanup(func() { d.Close() })
	return must.Get(d.Open(name))
}

func floats(v shard.Value) []float32 { return kernels.Floats(must.Get(shard.Load(v, tensor.F32))) }

func TestZeRO1StateIsWhatWasTrained(t *testing.T) {
	twin := fixtures.Path(t, zero1Twin)
	c, truth := open(t, fixtures.Path(t, zero1), twin), map[string]tensor.View{}
	for _, view := range must.Get(safetensors.Read(openFile(t, twin, "truth.safetensors"))).Tensors {
		truth[view.Name] = view
	}
	training := must.Get(c.Optimizer.Read(t.Context()))
	if got := training.Counters; got["step"] != "3" || got["iteration"] != "3" || got["consumed_train_samples"] != "72" || c.Optimizer.Form != "ZeRO-1" {
		t.Errorf("form %s, counters %v", c.Optimizer.Form, got)
	}
	for _, state := range model.OptimizerStates() {
		m := *c.Model
		m.Values = shard.Values{}
		for name := range c.Model.Values {
			m.Values[name] = training.Values[state.Of(name)]
		}
		for name, value := range must.Get(m.Flatten()).Values {
			want, ok := truth[string(state)+"."+name]
			if !ok || must.Get(shard.Compare(shard.StoredView(want), value, tensor.Whole(want.Shape))).Count > 0 {
				t.Errorf("the %s of %s is not the truth", state, name)
			}
		}
	}
}

// The fixture took one step with each weight as its own gradient.
func TestPlainMomentsBelongToTheirWeights(t *testing.T) {
	for _, path := range []string{fixtures.Path(t, adam), must.Get(reshard(t, fixtures.Path(t, adam), on(1, 2, 1)))} {
		c := open(t, path, "")
		training := must.Get(c.Optimizer.Read(t.Context()))
		for name, weight := range c.Model.Values {
			moments := floats(training.Values[model.ExpAvg.Of(name)])
			for i, w := range floats(weight) {
				if gap := moments[i] - 0.1*w; gap*gap > 1e-6*w*w {
					t.Fatalf("%s: weight %v has the moment %v", name, w, moments[i])
				}
			}
		}
	}
}

// contents spells out a saved value, with the data of its tensors.
func contents(value any) any {
	if view, ok := value.(tensor.View); ok {
		return []any{view.DType, fmt.Sprint(view.Shape), floats(shard.StoredView(view))}
	}
	var all []any
	if dict, ok := pickle.AsDict(value); ok {
		for _, entry := range dict.Entries {
			all = append(all, entry.Key, contents(entry.Value))
		}
	} else if items, ok := pickle.AsSlice(value); ok {
		for _, item := range items {
			all = append(all, contents(item))
		}
	} else {
		return value
	}
	return all
}

func TestChainsOfGridsEndInNanotronsOwnFiles(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for fixture, home := range map[string]layouts.Grid{zero1: {TP: 2, PP: 1, EP: 1, DP: 2}, adam: {TP: 2, PP: 1, EP: 2, DP: 1}} {
		src := fixtures.Path(t, fixture)
		// 25 ranks are more than a norm has elements.
		path := must.Get(reshard(t, src, moeckpt.ConvertOptions{Grid: layouts.Grid{TP: 1, PP: 2, EP: 1, DP: 3}}))
		for _, dp := range []int{1, 25} {
			grid := layouts.Grid{TP: 1 + dp%25*r.IntN(2), PP: 1, EP: home.EP, DP: dp}
			path = must.Get(reshard(t, path, moeckpt.ConvertOptions{Grid: grid}))
		}
		path = must.Get(reshard(t, path, moeckpt.ConvertOptions{Grid: home, Verify: true, Device: "cpu"}))
		for _, file := range must.Get(filepath.Glob(filepath.Join(src, "*", "[ol]*.pt"))) {
			name := must.Get(filepath.Rel(src, file))
			want, got := must.Get(torchzip.Read(openFile(t, src, name))), must.Get(torchzip.Read(openFile(t, path, name)))
			if !reflect.DeepEqual(contents(want), contents(got)) {
				t.Errorf("%s: %s is not as nanotron wrote it", fixture, name)
			}
		}
		var want, got any
		must.OK(t, json.Unmarshal([]byte(read(t, src, "optimizer/optimizer_config.json")), &want))
		must.OK(t, json.Unmarshal([]byte(read(t, path, "optimizer/optimizer_config.json")), &got))
		if !reflect.DeepEqual(want, got) {
			t.Errorf("%s: optimizer_config.json is %v, want %v", fixture, got, want)
		}
	}
}

func TestMasterOfOtherWeightsStopsEveryKindOfRun(t *testing.T) {
	src := fixtures.Copy(t, zero1)
	editWeightFile(t, filepath.Join(src, "model/model/decoder/1/pp_block/mlp/experts/model_merged_down_proj.safetensors"),
		func(f *weightFile) { f.Data[len(f.Data)-2] ^= 1 })
	const want = "layer 1 expert 3 down"
	named := func(err error) bool {
		return err != nil && strings.Contains(err.Error(), want) && strings.Contains(err.Error(), "at [23 19] the master weight")
	}
	if dst, err := reshard(t, src, on(1, 1, 1)); !named(err) {
		t.Errorf("reshard: %v", err)
	} else if _, err := os.Stat(dst); err == nil {
		t.Error("the output was published")
	}
	if _, err := convert(t, src, moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{MasterWeights: true, DType: tensor.F16}}); !named(err) {
		t.Errorf("--master-weights: %v", err)
	}
	dst := filepath.Join(t.TempDir(), "out")
	for _, resume := range []bool{false, true} {
		stopped := false
		for part := range 3 {
			run := moeckpt.RunOptions{Part: fmt.Sprint(part, "/3"), Resume: resume}
			summary, err := moeckpt.Reshard(t.Context(), src, dst, moeckpt.ConvertOptions{RunOptions: run})
			if stopped = stopped || named(err); err == nil && summary.Published {
				t.Error("the parts published the output")
			}
		}
		if !stopped {
			t.Errorf("--resume=%v: no part named the parameter", resume)
		}
	}
	if report := diffWithOptimizer(t, src, ""); len(report.Findings) != 1 || report.Findings[0].Param != want+" master" {
		t.Errorf("verify found %+v", report.Findings)
	}
}

func TestDiffNamesTheStateThatDiffers(t *testing.T) {
	src := fixtures.Path(t, zero1)
	other := must.Get(reshard(t, src, moeckpt.ConvertOptions{Grid: layouts.Grid{TP: 1, DP: 1}}))
	const name = "optimizer/optimizer_pp-0-of-1_dp-0-of-1_tp-0-of-1_exp-0-of-1.pt"
	state, _ := pickle.Get[*pickle.Dict](must.Get(torchzip.Read(openFile(t, other, name))), "state")
	moment, _ := pickle.Get[tensor.View](state.Entries[1].Value, "exp_avg_sq")
	data := []byte(read(t, other, name))
	data[moment.Offset] ^= 1
	write(t, filepath.Join(other, name), string(data))
	replace(t, other, "checkpoint_metadata.json", `samples": 72`, `samples": 96`)
	var found []string
	for _, f := range diffWithOptimizer(t, src, other).Findings {
		found = append(found, f.Param)
	}
	if got := strings.Join(found, ", "); got != "consumed_train_samples, layer 0 attention norm exp_avg_sq" {
		t.Errorf("found %s", got)
	}
}

func TestStateReplicasThatDisagreeNeedAllowLossy(t *testing.T) {
	src := fixtures.Copy(t, zero1)
	// One tensor rank gets another bit in a norm's moment, in a file that is sound.
	const name = "optimizer/optimizer_pp-0-of-1_dp-0-of-2_tp-1-of-2_exp-0-of-1.pt"
	state, _ := pickle.Get[*pickle.Dict](must.Get(torchzip.Read(openFile(t, src, name))), "state")
	moment, _ := pickle.Get[tensor.View](state.Entries[1].Value, "exp_avg")
	data := []byte(read(t, src, name))
	data[moment.Offset] ^= 1
	crc := func(sum uint32) []byte { return binary.LittleEndian.AppendUint32(nil, sum) }
	data = bytes.ReplaceAll(data, crc(moment.Storage.CRC32), crc(crc32.ChecksumIEEE(data[moment.Storage.Offset:][:moment.Storage.Size])))
	write(t, filepath.Join(src, name), string(data))

	options := on(1, 1, 1)
	if _, err := reshard(t, src, options); err == nil || !strings.Contains(err.Error(), "replicas disagree") || !strings.Contains(err.Error(), "--allow-lossy") {
		t.Errorf("got %v", err)
	}
	var warnings []string
	options.AllowLossy, options.Verify, options.Device, options.Warn = true, true, "cpu", func(w string) { warnings = append(warnings, w) }
	dst := must.Get(reshard(t, src, options))
	wantWarning(t, warnings, "the first rank's copy is taken")
	if report := diffWithOptimizer(t, fixtures.Path(t, zero1), dst); !report.OK() {
		t.Errorf("%+v", report.Findings)
	}
}

func TestMasterWeightsAreExported(t *testing.T) {
	twin := fixtures.Path(t, zero1Twin)
	options := moeckpt.ConvertOptions{To: "hf", Edits: moeckpt.Edits{MasterWeights: true}, OpenOptions: moeckpt.OpenOptions{Config: twin}}
	dst, compared := must.Get(convert(t, fixtures.Path(t, zero1), options)), 0
	exported := must.Get(open(t, dst, "").Model.Flatten()).Values
	for _, view := range must.Get(safetensors.Read(openFile(t, twin, "truth.safetensors"))).Tensors {
		if name, ok := strings.CutPrefix(view.Name, "master."); ok {
			want, got := must.Get(shard.Load(shard.StoredView(view), tensor.F32)), must.Get(shard.Load(exported[name], tensor.F32))
			if compared++; !bytes.Equal(want.Data, got.Data) {
				t.Errorf("%s is not its master", name)
			}
		}
	}
	if compared != len(exported) || !strings.Contains(read(t, dst, "config.json"), `"float32"`) {
		t.Errorf("%d of %d tensors compared, with the config %s", compared, len(exported), read(t, dst, "config.json"))
	}
}

func TestStateThatCannotBeCarriedIsRefused(t *testing.T) {
	rename := func(from, to string) func(*testing.T, string) {
		return func(t *testing.T, dir string) {
			must.OK(t, os.Rename(filepath.Join(dir, from), filepath.Join(dir, to)))
		}
	}
	for want, test := range map[string]struct {
		damage  func(*testing.T, string)
		options moeckpt.ConvertOptions
	}{
		"exp-0-of-1.pt is missing":    {damage: rename(firstRank, "elsewhere.pt")},
		"is no part of a save":        {damage: rename("random/tp-0-of-2_dp-0-of-2_pp-0-of-1.pt", "optimizer/optimizer_pp-0-of-2.pt")},
		"lr_scheduler_pp-0-of-1_tp-0": {damage: rename("lr_scheduler", "elsewhere")},
		"the optimizer is sgd":        {damage: edit("config.yaml", "name: adamW", "name: sgd")},
		"an edit, a cast":             {options: moeckpt.ConvertOptions{Edits: moeckpt.Edits{DType: tensor.F32}}},
		"is of format 1.5":            {options: moeckpt.ConvertOptions{Dialect: layouts.Dialect{NanotronVersion: "1.4"}}},
	} {
		src := fixtures.Copy(t, zero1)
		if test.damage != nil {
			test.damage(t, src)
		}
		test.options.DryRun = true
		if _, err := reshard(t, src, test.options); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "--weights-only") {
			t.Errorf("got %v; want %q and --weights-only", err, want)
		}
		test.options.WeightsOnly = true
		if _, err := reshard(t, src, test.options); err != nil {
			t.Errorf("%s: --weights-only: %v", want, err)
		}
	}
}
