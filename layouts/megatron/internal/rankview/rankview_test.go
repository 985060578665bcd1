package rankview

import (
	"go/build"
	"path"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
)

func TestViewsAreWrittenApartFromThePlacement(t *testing.T) {
	for _, imported := range must.Get(build.ImportDir(".", 0)).Imports {
		if name := path.Base(imported); name == "blocks" || name == "grid" || name == "shard" {
			t.Errorf("the package imports %s", imported)
		}
	}
}

func TestKindWithNoViewIsRefusedByName(t *testing.T) {
	c := &Checkpoint{
		Spec:   &model.Spec{Layers: []model.Layer{{Dense: 8}}},
		Stages: [][]*disk.Rank{{{Chunks: disk.States{{}}}}}, TP: 1, Global: true,
	}
	must.Get(c.Layer(0))

	defer func() { views[model.MLPBlock] = denseMLP }()
	delete(views, model.MLPBlock)
	_, err := c.Layer(0)
	must.Fail(t, err, "layer 0", string(model.MLPBlock))
}
