package source

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/shard/run"
)

// Locate returns where the checkpoint or the config that the user named lies, as a clean path.
func Locate(path string) (string, error) {
	if run.Unfinished(path) {
		return "", errkind.Errorf(run.ErrUnfinished, "%s is an unfinished output of moeckpt; repeat its conversion with --resume", path)
	}
	path, err := store.Pin(path)
	if err == nil {
		path, err = hf.Resolve(path)
	}
	if err != nil {
		return "", err
	}
	if _, err = store.Stat(path); errors.Is(err, fs.ErrNotExist) {
		err = errkind.Errorf(fs.ErrNotExist, "%s does not exist", path)
	}
	return store.Clean(path), err
}

// CheckApart refuses a destination whose writing or replacing would change the source.
func (c *Checkpoint) CheckApart(dst string) error {
	for _, path := range append([]string{c.Path}, c.otherPaths...) {
		if store.FirstWithin(path, dst) != "" {
			return fmt.Errorf("%s is, or lies inside, the source %s, which is never changed; choose another destination", dst, path)
		}
	}
	var names []string
	for _, file := range c.files() {
		names = append(names, file.Name())
	}
	for _, dir := range run.Territory(dst) {
		if !store.IsDir(dir) {
			continue
		}
		if name := store.FirstWithin(dir, names...); name != "" {
			return fmt.Errorf("%s holds %s, which is part of the source; choose another destination", dir, name)
		}
	}
	return nil
}
