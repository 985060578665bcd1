package megatron_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	inBuckets = "optimizer/qwen3_moe-buckets-tp2-ep2-etp1-dp2-grouped"
	inTorch   = "optimizer/qwen3_moe-torch-tp2-ep4-etp1-grouped"
)

// runs lists the checkpoints that Megatron and Megatron-Bridge saved with the state that their twins record.
func runs(t *testing.T) (names []string) {
	for _, dir := range fixtures.Glob(t, "optimizer/*/latest_checkpointed_iteration.txt") {
		names = append(names, path.Dir(dir))
	}
	if len(names) < 14 {
		t.Fatalf("only %d fixtures were found", len(names))
	}
	return names
}

func twinOfRun(t *testing.T, name string) string {
	family, _, _ := strings.Cut(name, "-")
	if strings.Contains(name, "-tied-") {
		family += "-tied"
	}
	return fixtures.Path(t, family+"-hf")
}

func withState(o options) options {
	o.WithOptimizer = true
	return o
}

func stateOf(t *testing.T, dir string) *model.Training {
	t.Helper()
	training, err := open(t, dir, "").Optimizer.Read(t.Context())
	must.OK(t, err)
	return training
}

func wantTruth(t *testing.T, dir, twin string) {
	t.Helper()
	files := layouts.OpenDir(twin)
	defer files.Close()
	c := open(t, dir, twin)
	training, got := must.Get(c.Optimizer.Read(t.Context())), shard.Values{}
	for _, state := range model.OptimizerStates() {
		m := *c.Model
		m.Values = shard.Values{}
		for name, weight := range c.Model.Values {
			m.Values[name] = cmp.Or(training.Values[state.Of(name)], weight)
		}
		for name, value := range must.Get(m.Flatten()).Values {
			got[string(state)+"."+name] = value
		}
	}
	truth := must.Get(safetensors.Read(must.Get(files.Open("truth.safetensors")))).Tensors
	if len(truth) != len(training.Values) {
		t.Errorf("%d states, want %d", len(training.Values), len(truth))
	}
	for _, view := range truth {
		if got[view.Name] == nil || !reflect.DeepEqual(load(got[view.Name]), load(shard.StoredView(view))) {
			t.Fatalf("%s is not the truth", view.Name)
		}
	}
	for name, want := range map[string]string{
		"step": "3", "iteration": "3", "consumed_train_samples": "72", "scheduler num_steps": "72", "group wd_mult=0 betas": "0.9 0.95",
	} {
		if training.Counters[name] != want {
			t.Errorf("%s is %q, want %s", name, training.Counters[name], want)
		}
	}
}

func wantSameState(t *testing.T, got, want *model.Training) {
	t.Helper()
	if !maps.Equal(got.Counters, want.Counters) || len(got.Values) != len(want.Values) {
		t.Fatalf("%d states and the counters %v, want %d and %v", len(got.Values), got.Counters, len(want.Values), want.Counters)
	}
	for name, value := range want.Values {
		if !slices.Equal(load(got.Values[name]).Data, load(value).Data) {
			t.Fatalf("%s differs", name)
		}
	}
}

func TestStateOfEveryFixtureIsTheTruth(t *testing.T) {
	for _, name := range runs(t) {
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			wantTruth(t, fixtures.Path(t, name), twinOfRun(t, name))
		})
	}
}

// randomTarget may name a grid that a model does not fit.
func randomTarget(random *rand.Rand) options {
	pick := func(words ...string) string { return words[random.IntN(len(words))] }
	o := options{To: "megatron-dist", Dialect: dialect{OptimizerForm: pick("named", "buckets", "buckets", "plain")}}
	if random.IntN(2) == 0 {
		o = options{To: "megatron", Dialect: dialect{OptimizerForm: pick("distributed", "distributed", "plain")}}
	}
	o.Grid = grid{TP: 1 << random.IntN(2), PP: 1 + random.IntN(3), VPP: 1 + random.IntN(2), EP: 1 << random.IntN(3), ETP: 1 << random.IntN(2)}
	o.Dialect.Impl, o.Dialect.Experts = pick("te", "te", "local"), pick("te-grouped", "sequential", "sequential", "legacy-grouped")
	o.Dialect.VocabMultiple = 1 << random.IntN(8)
	return withState(o)
}

// randomStep converts to a random grid and form that the weights alone could take.
func randomStep(t *testing.T, random *rand.Rand, src string) string {
	t.Helper()
	m := open(t, src, "").Model
	for range 500 {
		o := randomTarget(random)
		weights := layouts.Target{Grid: o.Grid, Dialect: o.Dialect, Reshard: true}
		weights.Dialect.OptimizerForm = ""
		if _, err := map[string]layouts.Layout{"megatron": megatron.Torch, "megatron-dist": megatron.Dist}[o.To].Place(m, weights); err == nil {
			t.Logf("%s %v %+v", o.To, o.Grid, o.Dialect)
			return foreign(convert(t, src, o))
		}
	}
	t.Fatal("no grid fits")
	return ""
}

func TestStateSurvivesChainsOfGridsAndForms(t *testing.T) {
	for seed, name := range runs(t) {
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			random, dir := rand.New(rand.NewPCG(uint64(seed), 1)), fixtures.Path(t, name)
			for range 3 {
				dir = randomStep(t, random, dir)
			}
			wantTruth(t, dir, twinOfRun(t, name))
		})
	}
}

func TestEveryKindOfBlockHasState(t *testing.T) {
	for seed, name := range []string{"hf/deepseek_v3-mtp", "hf/gpt_oss", "dense/hf/qwen2", "linear/hf/qwen3_next", "linear/hf/nemotron_h", "sparse/hf/deepseek_v32", "sparse/hf/deepseek_v4"} {
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			random, start := rand.New(rand.NewPCG(uint64(seed), 2)), filepath.Join(t.TempDir(), "start")
			o := moeckpt.SynthOptions{Like: filepath.Join(fixtures.Path(t, name), "config.json"), WithOptimizer: true, RunOptions: moeckpt.RunOptions{NoSync: true}}
			must.Get(moeckpt.Synth(t.Context(), start, o))
			wantSameState(t, stateOf(t, randomStep(t, random, randomStep(t, random, start))), stateOf(t, start))
		})
	}
}

// The flat buffers follow the order of registration, which is that of the state dicts that Megatron saves.
func TestTensorsAreInTheOrderOfRegistration(t *testing.T) {
	order := func(file string) map[string][]string {
		names := map[string][]string{}
		for key, state := range stateDicts(readTorch(file)) {
			for _, entry := range state.Entries {
				if block, ok := entry.Value.(tensor.Block); ok && block.DType.IsFloat() && block.Shape.Elements() > 0 {
					names[key] = append(names[key], entry.Key.(string))
				}
			}
		}
		return names
	}
	for _, name := range slices.Concat(fixtures.Glob(t, "megatron/*-torch-*"), fixtures.Glob(t, "optimizer/*-torch-*"), fixtures.OfFamilies(t, "megatron/*-torch-*")) {
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			source := fixtures.Path(t, name)
			theirs, out := rankFiles(source), convert(t, source, weightsOnly(options{}))
			for _, file := range []string{theirs[0], theirs[len(theirs)-1]} {
				ours := filepath.Join(out, "release", filepath.Base(filepath.Dir(file)), filepath.Base(file))
				if got, want := order(ours), order(file); len(want) == 0 || !reflect.DeepEqual(got, want) {
					t.Errorf("the order is\n%v, want\n%v", got, want)
				}
			}
		})
	}
}

// optimizerItems returns the shapes of the optimizer's tensors, and its objects but for the padded lengths.
func optimizerItems(checkpoint string) map[string]any {
	dir := layouts.OpenDir(filepath.Dir(indexOf(checkpoint)))
	defer dir.Close()
	metadata, items := must.Get(dcp.ReadMetadata(must.Get(dir.Open(".metadata")))), map[string]any{}
	for _, t := range metadata.Tensors {
		items[t.Name] = t.Info
	}
	for _, object := range metadata.Objects {
		items[object.Name] = plainly(must.Get(dcp.ReadObject(object, dir.Open)))
	}
	maps.DeleteFunc(items, func(name string, _ any) bool {
		return !strings.Contains(name, "optimizer.") || strings.Contains(name, "per_bucket_numel/")
	})
	return items
}

// plainly turns dicts into maps, whose order does not count.
func plainly(value any) any {
	if all, ok := pickle.AsSlice(value); ok {
		var items []any
		for _, item := range all {
			items = append(items, plainly(item))
		}
		return items
	}
	if dict, ok := value.(*pickle.Dict); ok {
		entries := map[string]any{}
		for _, entry := range dict.Entries {
			entries[fmt.Sprint(entry.Key)] = plainly(entry.Value)
		}
		return entries
	}
	return value
}

func TestStateIsWrittenUnderMegatronsOwnKeys(t *testing.T) {
	for _, name := range runs(t) {
		if !strings.Contains(name, "-buckets-") && !strings.Contains(name, "-named-") || strings.Contains(name, "bridge") || strings.Contains(name, "-v0.") {
			continue
		}
		source := fixtures.Path(t, name)
		form := open(t, source, "").Optimizer.Form
		got, want := optimizerItems(convert(t, source, options{Dialect: dialect{OptimizerForm: form}})), optimizerItems(source)
		for key, item := range want {
			if !reflect.DeepEqual(got[key], item) {
				t.Fatalf("%s: %s is %v, want %v", name, key, got[key], item)
			}
		}
		// Named state repeats a norm under the name that the other layer spec looks for.
		if len(got) != len(want) && form != "named" || len(want) == 0 {
			t.Errorf("%s: %d items, want %d", name, len(got), len(want))
		}
	}
}

func commonOf(dir string) string { return filepath.Join(filepath.Dir(indexOf(dir)), "common.pt") }

func TestChainIsShapedForTheTarget(t *testing.T) {
	dir := fixtures.Path(t, inBuckets)
	for _, c := range []struct {
		grid grid
		want string // wd_mult and is_expert_parallel of each link's groups
	}{
		{grid{TP: 1, EP: 1}, "[[1 false 0 false]]"},
		{grid{EP: 4}, "[[1 false 0 false] [1 true]]"},
		{grid{TP: 2, EP: 1, ETP: 1}, "[[1 false 0 false] [1 true]]"},
	} {
		dir = convert(t, dir, options{Grid: c.grid})
		chain, _ := pickle.Get[*pickle.Dict](readTorch(commonOf(dir)), "optimizer")
		links := []any{chain}
		if _, bare := chain.Get("optimizer"); !bare {
			links = []any{chain.Entries[0].Value, chain.Entries[1].Value}
		}
		got := make([][]any, len(links))
		for i, link := range links {
			groups, _ := pickle.Get[*pickle.List](link, "optimizer", "param_groups")
			for _, group := range groups.Items {
				settings := plainly(group).(map[string]any)
				got[i] = append(got[i], settings["wd_mult"], settings["is_expert_parallel"])
			}
		}
		if fmt.Sprint(got) != c.want {
			t.Errorf("%v: the groups are %v, want %s", c.grid, got, c.want)
		}
	}
}

func TestFlagsResumeTheRun(t *testing.T) {
	out := convert(t, fixtures.Path(t, inTorch), options{Grid: grid{EP: 2}})
	wantText(t, flagsOf(out), "\n--bf16\n", "\n--use-distributed-optimizer\n", "\n--overlap-grad-reduce\n--ddp-bucket-size 3000\n", "\n--global-batch-size 24\n",
		"\n--lr 0.01\n", "\n--lr-warmup-iters 2\n", "\n--adam-beta2 0.95\n", "\n--clip-grad 0\n", "\n--no-load-rng\n", "Random state cannot be resharded")
	wantArgs(t, out, map[string]any{"consumed_train_samples": 72, "no_save_optim": false})
	if tracker := must.Get(os.ReadFile(filepath.Join(out, "latest_checkpointed_iteration.txt"))); string(tracker) != "3" {
		t.Errorf("the tracker holds %q, want 3", tracker)
	}
}

func TestTrainedPaddingRowsKeepTheirState(t *testing.T) {
	source := fixtures.Path(t, trained)
	want := stateOf(t, source)
	got := stateOf(t, convert(t, source, withState(options{To: "megatron", Grid: grid{TP: 2}})))
	if moments := load(want.Padding[model.ExpAvg.Of(model.PaddingName(model.Head))]).Data; slices.Max(moments) == 0 {
		t.Fatal("the fixture's padding has no moments")
	}
	for name, rows := range want.Padding {
		if own := load(rows).Data; !slices.Equal(load(got.Padding[name]).Data[:len(own)], own) {
			t.Errorf("%s differs", name)
		}
	}
}

func editChains(dir string, edit func(links []any)) {
	for _, file := range rankFiles(dir) {
		editTorch(file, func(root *pickle.Dict) {
			chain, _ := pickle.Get[*pickle.List](root, "optimizer")
			edit(chain.Items)
		})
	}
}

func TestLossScaleAndSkippedStepsAreCarried(t *testing.T) {
	dir := fixtures.Copy(t, inTorch)
	editChains(dir, func(links []any) {
		for _, link := range links {
			link.(*pickle.Dict).Add("grad_scaler", &pickle.Dict{Entries: []pickle.Entry{{Key: "scale", Value: 512.0}, {Key: "growth_tracker", Value: 7}}})
			groups, _ := pickle.Get[*pickle.List](link, "optimizer", "param_groups")
			for _, group := range groups.Items {
				group.(*pickle.Dict).Set("step", 2)
			}
		}
	})
	for _, target := range [][2]string{{"megatron-dist", "buckets"}, {"megatron", "plain"}, {"megatron-dist", "named"}, {"megatron", "distributed"}} {
		dir = convert(t, dir, withState(options{To: target[0], Dialect: dialect{OptimizerForm: target[1]}}))
		if got := stateOf(t, dir).Counters; got["loss scale"] != "512" || got["loss growth_tracker"] != "7" || got["step"] != "2" || got["iteration"] != "3" {
			t.Errorf("%v: the counters are %v", target, got)
		}
	}
}

// Both orders of the experts give buffers of one length, and Megatron would load either.
func TestWrongOrderOfExpertsStopsTheRun(t *testing.T) {
	dir := foreign(convert(t, fixtures.Path(t, inBuckets), options{Dialect: dialect{OptimizerForm: "buckets"}}))
	editTorch(commonOf(dir), func(root *pickle.Dict) {
		argsIn(root).Set("moe_grouped_gemm", false)
		argsIn(root).Set("ddp_bucket_size", nil)
	})
	out, err := tryConvert(t, dir, options{})
	must.Fail(t, err, "expert", "master")
	if _, err := os.Stat(out); err == nil {
		t.Error("the output was published")
	}
}

func TestStateThatCannotBeCarriedIsRefusedByName(t *testing.T) {
	arg := func(key string, value any) func(string) {
		return func(dir string) { setArgs(dir, map[string]any{key: value}) }
	}
	flatFile := func(dir, rank string) string { return filepath.Join(dir, "iter_0000003", rank, "distrib_optim.pt") }
	for _, c := range []struct {
		want string
		edit func(dir string)
	}{
		{`the optimizer is "muon"`, arg("optimizer", "muon")},
		{"FP8", arg("fp8_param_gather", true)},
		{"int16 remainders", arg("use_precision_aware_optimizer", true)},
		{"overlap_param_gather_with_optimizer_step", arg("overlap_param_gather_with_optimizer_step", true)},
		{"distrib_optim.pt is missing", func(dir string) { must.Do(os.Remove(flatFile(dir, "mp_rank_01_003"))) }},
		{"frozen parameters", func(dir string) { // a rank with no dense state
			must.Do(os.WriteFile(flatFile(dir, "mp_rank_00_000"), must.Get(os.ReadFile(flatFile(dir, "mp_rank_00_002"))), 0o644))
		}},
		{"records no step", func(dir string) {
			editChains(dir, func(links []any) {
				for _, link := range links {
					groups, _ := pickle.Get[*pickle.List](link, "optimizer", "param_groups")
					for _, group := range groups.Items {
						group.(*pickle.Dict).Delete("step")
					}
				}
			})
		}},
	} {
		dir := fixtures.Copy(t, inTorch)
		c.edit(dir)
		_, err := tryConvert(t, dir, options{})
		must.Fail(t, err, c.want, "--weights-only")
		o := weightsOnly(options{})
		o.DryRun = true
		convert(t, dir, o)
	}
	for want, d := range map[string]dialect{"valid: distributed plain": {OptimizerForm: "buckets"}, "that of iteration 3": {Iteration: 9}} {
		_, err := tryConvert(t, fixtures.Path(t, inTorch), options{Dialect: d})
		must.Fail(t, err, want)
	}
}

// places lists a way to replace each value that lies inside another.
func places(value any) (all []func(any)) {
	if list, ok := value.(*pickle.List); ok {
		for i, item := range list.Items {
			all = append(append(all, func(v any) { list.Items[i] = v }), places(item)...)
		}
	} else if dict, ok := value.(*pickle.Dict); ok {
		for i, entry := range dict.Entries {
			all = append(append(all, func(v any) { dict.Entries[i].Value = v }), places(entry.Value)...)
		}
	}
	return all
}

func FuzzOptimizerSettings(f *testing.F) {
	loop := &pickle.List{}
	loop.Items = []any{loop}
	junk := []any{nil, -1, 0, 3, 1 << 62, 0.5, "x", true, &pickle.List{}, loop, &pickle.Dict{}, pickle.Tuple{1, 2, 3}}
	keys := strings.Fields(`tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size expert_tensor_parallel_size
		virtual_pipeline_model_parallel_size ddp_bucket_size ddp_num_buckets data_parallel_size consumed_train_samples decoupled_lr lr optimizer`)
	for seed := range uint16(24) {
		f.Add(seed%2 == 0, seed*7, uint8(seed))
	}
	sources := map[bool]string{}
	for buckets, form := range map[bool]string{true: "buckets", false: "named"} {
		sources[buckets] = foreign(convert(f, fixtures.Path(f, "optimizer/mixtral-buckets-dp3"), options{Grid: grid{EP: 2}, Dialect: dialect{OptimizerForm: form}}))
	}
	f.Fuzz(func(t *testing.T, buckets bool, place uint16, kind uint8) {
		dir := filepath.Join(t.TempDir(), "edited")
		must.Do(os.CopyFS(dir, os.DirFS(sources[buckets])))
		editTorch(commonOf(dir), func(root *pickle.Dict) {
			all := places(root)
			for _, key := range keys {
				all = append(all, func(v any) { argsIn(root).Set(key, v) })
			}
			all[int(place)%len(all)](junk[int(kind)%len(junk)])
		})
		o := options{}
		o.DryRun = true
		if _, err := tryConvert(t, dir, o); err != nil && !strings.Contains(err.Error(), dir) && !strings.Contains(err.Error(), "--") {
			t.Errorf("the error names neither the checkpoint nor a flag: %v", err)
		}
	})
}

func TestWeightsAloneUnderAnIteration(t *testing.T) {
	out := convert(t, twin(t, "mixtral"), options{To: "megatron", Dialect: dialect{Iteration: 12}})
	wantText(t, flagsOf(out), "\n--no-load-optim\n--no-load-rng\n")
	if c := open(t, out, ""); c.Iteration != 12 || c.Optimizer != nil || !strings.Contains(rankFiles(out)[0], "iter_0000012") {
		t.Errorf("iteration %d in %v", c.Iteration, rankFiles(out))
	}
}
