package blocks

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func TestKindWithNoEntryIsRefusedByName(t *testing.T) {
	spec, framework := must.Get(must.Get(model.Preset("kimi-k2")).Spec()), &Framework{Name: "Megatron"}
	must.OK(t, Summarise(spec, framework).Check())

	defer register(model.MoEBlock, kinds[model.MoEBlock])
	delete(kinds, model.MoEBlock)
	must.Fail(t, Summarise(spec, framework).Check(), "layer 1", string(model.MoEBlock))
}
