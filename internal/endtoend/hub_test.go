package endtoend

import (
	"maps"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store/hub/hubtest"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/layouts"
)

func TestTheHubGivesTheLocalBytes(t *testing.T) {
	var network storetest.Network
	hub := hubtest.Start(t, network.Wrap)
	for name, c := range map[string]struct {
		fixture string
		o       moeckpt.ConvertOptions
	}{
		"split":      {"hf/qwen3_moe", to("megatron", layouts.Grid{TP: 2, EP: 2})},
		"transposed": {"hf/gpt_oss", to("megatron-dist", noGrid)},
		"ranks":      {"megatron/qwen3_moe-torch-tp1", to("hf-fused", noGrid)},
		"chunks":     {"trained/qwen3_moe-torch_dist-ep2", to("hf", noGrid)},
	} {
		local := fixtures.Path(t, c.fixture)
		hub.Add("org/"+name, local)
		want := tree(t, convert(t, local, c.o))
		network.Requests.Store(0)
		if !maps.Equal(want, tree(t, convert(t, "hf://org/"+name, c.o))) {
			t.Errorf("%s: the output differs", name)
		}
		// Each of these has far more tensors.
		if requests := network.Requests.Load(); requests > 50 {
			t.Errorf("%s: %d requests", name, requests)
		}
	}

	ranks, o := fixtures.Path(t, "megatron/qwen3_moe-torch-tp1"), to("hf", noGrid)
	o.Config, o.Verify = fixtures.Path(t, "hf/qwen3_moe"), true
	want := tree(t, convert(t, ranks, o))
	if o.Config = "hf://org/split"; !maps.Equal(want, tree(t, convert(t, "hf://org/ranks", o))) {
		t.Error("--config from the Hub gives another output")
	}
}

func TestInspectAndDryRunFetchOnlyHeaders(t *testing.T) {
	var network storetest.Network
	local, o := fixtures.Path(t, "hf/qwen3_moe"), to("megatron", noGrid)
	hubtest.Start(t, network.Wrap).Add("org/model", local)
	o.DryRun = true
	_, summary, err := tryConvert(t, "hf://org/model", o)
	must.OK(t, err)
	must.Get(moeckpt.Inspect(t.Context(), "hf://org/model", moeckpt.OpenOptions{}))
	if sent := network.Sent.Load(); sent > summary.Bytes/3 {
		t.Errorf("%d bytes were fetched of a model of %d", sent, summary.Bytes)
	}
}
