package main

import (
	"os"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// buggyMain is the command with one more layout, which panics at the place that BUG names.
func buggyMain() {
	layouts.Register(buggy{hf.Published})
	main()
}

type buggy struct{ layouts.Layout }

func (buggy) Name() string            { return "buggy" }
func (buggy) Detect(layouts.Dir) bool { return false }

func (b buggy) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	out, err := b.Layout.Place(m, target)
	if os.Getenv("BUG") == "plan" {
		out = nil
	}
	out.Files = append(out.Files, shard.CopiedFile("extra", buggyFile{}))
	return out, err
}

// buggyFile panics in the worker that copies it.
type buggyFile struct{}

func (buggyFile) Name() string { return "extra" }
func (buggyFile) Size() int64  { return 8 }

func (buggyFile) ReadAt(data []byte, _ int64) (int, error) { return int(data[len(data)]), nil }
