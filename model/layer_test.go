package model_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func TestBlocksOfALayer(t *testing.T) {
	for family, want := range map[string][]model.Block{
		"mixtral":     {{Kind: model.AttentionBlock, Norm: model.AttentionNorm}, {Kind: model.MoEBlock, Norm: model.MLPNorm}},
		"deepseek_v3": {{Kind: model.LatentAttentionBlock, Norm: model.AttentionNorm}, {Kind: model.MLPBlock, Norm: model.MLPNorm}},
		"longcat_flash": {
			{Kind: model.LatentAttentionBlock, Norm: model.AttentionNorm}, {Kind: model.MLPBlock, Norm: model.MLPNorm},
			{Kind: model.LatentAttentionBlock, Sublayer: 1, Norm: model.AttentionNorm}, {Kind: model.MLPBlock, Sublayer: 1, Norm: model.MLPNorm}, {Kind: model.MoEBlock},
		},
	} {
		spec := must.Get(fixtureConfig(t, family, "").Spec())
		if diff := cmp.Diff(want, spec.Layers[0].Blocks()); diff != "" {
			t.Errorf("%s: %s", family, diff)
		}
		var ofBlocks []model.Param
		for _, block := range want {
			ofBlocks = slices.AppendSeq(ofBlocks, spec.BlockParams(0, block))
		}
		ofLayer := slices.DeleteFunc(slices.Collect(spec.Params()), func(p model.Param) bool { return !strings.HasPrefix(p.String(), "layer 0 ") })
		if diff := cmp.Diff(ofLayer, ofBlocks); diff != "" {
			t.Errorf("%s: %s", family, diff)
		}
	}
}

func TestALayerMayHaveOneBlock(t *testing.T) {
	spec := must.Get(fixtureConfig(t, "mixtral", "").Spec())
	spec.Layers = []model.Layer{{Attention: spec.Layers[0].Attention}, {Dense: 8}}
	if err := spec.Normalise(); err != nil {
		t.Fatal(err)
	}
	var names []string
	for p := range spec.Params() {
		names = append(names, strings.TrimPrefix(p.String(), "layer "))
	}
	want := "0 attention norm, 0 query, 0 key, 0 value, 0 attention output, 1 mlp norm, 1 dense gate, 1 dense up, 1 dense down"
	if got := strings.Join(names[3:], ", "); got != want {
		t.Errorf("parameters: %s", got)
	}
	spec.Layers[1] = model.Layer{}
	must.Fail(t, spec.Normalise(), "layer 1", "neither attention nor an MLP")
	spec.Layers[1] = model.Layer{Dense: 8, Attention: model.Attention{HeadDim: 4}}
	must.Fail(t, spec.Normalise(), "layer 1", "number of heads")
}

func TestEveryRoleHasAClassAndAName(t *testing.T) {
	spec := must.Get(fixtureConfig(t, "mixtral", "").Spec())
	names := map[string]model.Role{}
	for _, role := range model.Roles() {
		name := model.Names{}.Of(spec, model.Param{Role: role})
		if role.Class() == 0 || names[name] != "" {
			t.Errorf("%s has class %d and the name %s, like %q", role, role.Class(), name, names[name])
		}
		names[name] = role
	}
}
