package forward

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
)

func TestAKindWithNoEntryIsNamed(t *testing.T) {
	spec := &model.Spec{Layers: []model.Layer{{Dense: 8}}}
	must.OK(t, Obstacle(spec))
	defer func(k kind) { kinds[model.MLPBlock] = k }(kinds[model.MLPBlock])
	delete(kinds, model.MLPBlock)
	must.Fail(t, Obstacle(spec), "has no dense mlp block")
}
