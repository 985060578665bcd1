package fsdp

import (
	"bytes"
	"os"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

type memoryFile struct{ *bytes.Reader }

func (memoryFile) Name() string { return "rank" }

func FuzzRankFile(f *testing.F) {
	for _, name := range []string{
		"deepseek_v3-verl-hsdp/actor/model_world_size_4_rank_1.pt",
		"qwen3_moe-verl-torch28/actor/model_world_size_3_rank_2.pt",
		"qwen3_moe-dcp-safetensors/model/shard-00003-model-00001-of-00001.safetensors",
	} {
		f.Add(must.Get(os.ReadFile(fixtures.Path(f, "fsdp/"+name))))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, read := range []func(tensor.File) ([]piece, error){rankPieces, safetensorsPieces} {
			pieces, err := read(memoryFile{bytes.NewReader(data)})
			s := &stateDict{tensors: map[string]*shard.Stored{}}
			if err != nil || s.addPieces([][]piece{pieces}) != nil {
				continue
			}
			for name, stored := range s.tensors {
				if chunks := stored.Chunks(); len(chunks) == 1 && chunks[0].View.Shape.Elements() != stored.Shape().Elements() {
					t.Errorf("%s: a part is taken for the whole", name)
				}
			}
		}
	})
}
