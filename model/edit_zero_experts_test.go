package model_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

// route is the router's definition, written out: the weight of each expert chosen for an input.
func route(m *model.Model, layer int, input []float64) map[int]float64 {
	spec := m.Spec.Layers[layer].MoE.Router
	read := func(role model.Role) []float32 {
		if value := m.Values[model.Param{Role: role, Layer: layer}.String()]; value != nil {
			return floats(value)
		}
		return make([]float32, 1000)
	}
	weight, logitBias, bias := read(model.RouterWeight), read(model.RouterBias), read(model.SelectionBias)
	scores, total := make([]float64, len(weight)/len(input)), 0.0
	for e := range scores {
		logit := float64(logitBias[e])
		for i, x := range input {
			logit += x * float64(weight[e*len(input)+i])
		}
		scores[e] = math.Exp(logit)
		total += scores[e]
	}
	biased := make([]float64, len(scores))
	for e, s := range scores {
		if scores[e] = s / total; spec.Sigmoid {
			scores[e] = s / (1 + s)
		}
		biased[e] = scores[e] + float64(bias[e])
	}
	if spec.Groups > 0 {
		groups := slices.Collect(slices.Chunk(biased, len(biased)/spec.Groups))
		bestTwo := func(group []float64) float64 {
			sorted := slices.Sorted(slices.Values(group))
			return sorted[len(sorted)-1] + sorted[len(sorted)-2]
		}
		slices.SortFunc(groups, func(a, b []float64) int { return cmp.Compare(bestTwo(b), bestTwo(a)) })
		for _, group := range groups[spec.TopGroups:] {
			copy(group, slices.Repeat([]float64{math.Inf(-1)}, len(group)))
		}
	}
	chosen, sum := map[int]float64{}, 0.0
	for range spec.TopK {
		best := slices.Index(biased, slices.Max(biased))
		chosen[best], biased[best], sum = scores[best]*spec.Scale, math.Inf(-1), sum+scores[best]
	}
	for e := range chosen {
		if spec.Renormalise {
			chosen[e] /= sum
		}
	}
	return chosen
}

// changedTokens counts the inputs, of 300, for which two models' last routers disagree.
func changedTokens(a, b *model.Model) (changed int) {
	random, layer := rand.New(rand.NewPCG(1, 2)), len(a.Spec.Layers)-1
	for range 300 {
		input := make([]float64, a.Spec.Hidden)
		for i := range input {
			input[i] = random.NormFloat64()
		}
		other := route(b, layer, input)
		for expert, weight := range route(a, layer, input) {
			if math.Abs(other[expert]-weight) > 1e-9 {
				changed++
				break
			}
		}
	}
	return changed
}

func TestExactZeroExpertsChangeNothingAndComeOutAgain(t *testing.T) {
	for _, c := range []struct {
		family, edits string
		count         int
	}{
		{"mixtral", "", 4}, {"qwen3_moe", "", 3}, {"qwen3_moe", "", 8}, {"olmoe", "", 8}, {"olmoe", "", 16}, {"qwen2_moe", "", 8},
		{"longcat_flash", "", 12}, {"longcat_flash", `"routed_scaling_factor": 2.827`, 24}, {"longcat_flash", `"zero_expert_num": 0`, 48},
		{"deepseek_v3", "", 4}, {"deepseek_v3-mtp", "", 2}, {"glm4_moe", `"n_group": 1, "topk_group": 1`, 3}, {"gpt_oss", "", 5}, {"llama4_text", "", 2},
	} {
		t.Run(fmt.Sprint(c.family, "+", c.count), func(t *testing.T) {
			original := randomModel(t, c.family, c.edits)
			larger, change, err := original.AddZeroExperts(c.count, model.ZeroOptions{})
			if err != nil || !change.Exact || len(change.Params) == 0 {
				t.Fatal(change, err)
			}
			last := len(original.Spec.Layers) - 1
			if added := larger.Spec.Layers[last].MoE.ZeroExperts - original.Spec.Layers[last].MoE.ZeroExperts; added != c.count {
				t.Errorf("added %d", added)
			}
			if changed := changedTokens(original, larger); changed > 0 {
				t.Errorf("%d tokens changed", changed)
			}
			if (larger.Config != nil) != (c.family == "longcat_flash") {
				t.Errorf("config: %v", larger.Config)
			}
			larger.Config = nil // as after a trip through a layout that keeps none
			restored, change, err := larger.RemoveZeroExperts(false)
			if err != nil || !change.Exact {
				t.Fatal(change, err)
			}
			wantSameModel(t, restored, original)
		})
	}
}

func TestZeroExpertsAddedTwiceComeOutAtOnce(t *testing.T) {
	original := randomModel(t, "mixtral", "")
	m := original
	for _, count := range []int{2, 3} {
		var err error
		if m, _, err = m.AddZeroExperts(count, model.ZeroOptions{}); err != nil {
			t.Fatal(err)
		}
	}
	restored, _, err := m.RemoveZeroExperts(false)
	if err != nil {
		t.Fatal(err)
	}
	wantSameModel(t, restored, original)
}

func TestLossyZeroExpertsNeedPermission(t *testing.T) {
	live := 0.5
	for _, c := range []struct {
		family, edits string
		count         int
		bias          *float64
		want          string
	}{
		{"olmoe", "", 4, nil, "exact: 8, 16, 24"},
		{"longcat_flash", "", 4, nil, "exact: 12, 24, 36"},
		{"deepseek_v3", `"n_routed_experts": 32`, 4, nil, "exact: 8, 16, 24"},
		{"llama4_text", `"num_experts_per_tok": 3`, 4, nil, "top-1"},
		{"qwen3_moe", "", 4, &live, "--zero-bias"},
		{"gpt_oss", "", 4, &live, "--zero-bias"},
		{"llama4_text", "", 4, &live, "--zero-bias"},
	} {
		original := randomModel(t, c.family, c.edits)
		_, _, err := original.AddZeroExperts(c.count, model.ZeroOptions{Bias: c.bias})
		must.Fail(t, err, c.want, "--allow-lossy")
		larger, change, err := original.AddZeroExperts(c.count, model.ZeroOptions{Bias: c.bias, AllowLossy: true})
		if err != nil || change.Exact || changedTokens(original, larger) == 0 {
			t.Fatalf("%s: %v, %v, or no token changed", c.family, change, err)
		}
		_, _, err = larger.RemoveZeroExperts(false)
		must.Fail(t, err, "--allow-lossy")
		smaller, change, err := larger.RemoveZeroExperts(true)
		if err != nil || change.Exact || smaller.Spec.Layers[1].MoE.ZeroExperts != 0 {
			t.Errorf("%s: %v, %v", c.family, change, err)
		}
	}
}

func TestZeroExpertsRefusals(t *testing.T) {
	m, nan := randomModel(t, "mixtral", ""), math.NaN()
	_, _, err := m.RemoveZeroExperts(true)
	must.Fail(t, err, "no zero experts")
	_, _, err = m.AddZeroExperts(1e9, model.ZeroOptions{})
	must.Fail(t, err, "1000000000")
	_, _, err = m.AddZeroExperts(1, model.ZeroOptions{Bias: &nan, AllowLossy: true})
	must.Fail(t, err, "finite")
	_, _, err = must.Get(m.Flatten()).AddZeroExperts(1, model.ZeroOptions{})
	must.Fail(t, err, "known family")
}
