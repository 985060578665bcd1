package megatron_test

import (
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/shard"
)

// withoutState returns named state whose index lacks the optimizer's keys that contain all of these parts.
func withoutState(t *testing.T, layerKeys string, parts ...string) string {
	dir := foreign(convert(t, fixtures.Path(t, "optimizer/mixtral-buckets-dp3"), options{Dialect: dialect{LayerKeys: layerKeys}}))
	index := must.Get(pickle.Decode(must.Get(os.ReadFile(indexOf(dir)))))
	tensors, _ := pickle.Get[*pickle.Dict](index, "state_dict_metadata")
	tensors.Entries = slices.DeleteFunc(tensors.Entries, func(e pickle.Entry) bool {
		key := e.Key.(string)
		return strings.HasPrefix(key, "optimizer.") && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(key, part) })
	})
	must.Do(os.WriteFile(indexOf(dir), must.Get(pickle.Encode(index)), 0o644))
	return dir
}

func TestFrozenParametersStayWithoutState(t *testing.T) {
	whole := stateOf(t, fixtures.Path(t, "optimizer/mixtral-buckets-dp3"))
	for _, frozen := range []string{"router", "embedding"} {
		want := *whole
		want.Values = maps.Clone(whole.Values)
		maps.DeleteFunc(want.Values, func(name string, _ shard.Value) bool { return strings.Contains(name, frozen) })
		out := convert(t, withoutState(t, "", frozen), options{Grid: grid{TP: 2, EP: 2}, Verify: true, Device: "cpu"})
		wantSameState(t, stateOf(t, out), &want)
		wantText(t, flagsOf(out), "Freeze the same parameters", frozen)
	}
}

func TestFrozenParametersThatCannotBePlacedAreRefused(t *testing.T) {
	for _, c := range []struct {
		want, dir string
		options   options
	}{
		{"only named state", withoutState(t, "", "router"), options{Dialect: dialect{OptimizerForm: "buckets"}}},
		{"--layer-keys numbered", withoutState(t, "numbered", "layers.0."), options{Dialect: dialect{LayerKeys: "stacked"}}},
		{"two optimizers empty", withoutState(t, "", ".experts."), options{Grid: grid{EP: 2}}},
		{"has no exp_avg_sq", withoutState(t, "", "exp_avg_sq", "router"), options{}},
		{"no parameter has any", withoutState(t, ""), options{}},
	} {
		_, err := tryConvert(t, c.dir, c.options)
		must.Fail(t, err, c.want, "--weights-only")
	}
}
