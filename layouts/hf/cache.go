package hf

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/store"
)

var repositoryName = regexp.MustCompile(`^[\w][\w.-]*/[\w][\w.-]*$`)

// Resolve turns a directory of the Hugging Face cache (models--org--name), or an org/name that is in
// the local cache, into the directory of its snapshot. Any other path is returned as it is.
// Nothing is downloaded.
func Resolve(path string) (string, error) {
	name := strings.TrimSuffix(path, "/")
	if store.Exists(path) || !repositoryName.MatchString(name) {
		return snapshotOf(path)
	}
	repository := hfenv.RepositoryDir(name)
	if _, err := store.Stat(repository); err != nil {
		return "", errkind.Errorf(fs.ErrNotExist, "%s does not exist, here or in the Hugging Face cache %s; hf://%s would read it from the Hub", path, hfenv.CacheDir(), name)
	}
	return snapshotOf(repository)
}

// snapshotOf returns the snapshot of the main branch, or else the only one. A path that is no
// directory of the cache stands for itself.
func snapshotOf(path string) (string, error) {
	folder := store.Join(path, "snapshots")
	snapshots, _ := store.List(folder)
	if len(snapshots) == 0 || !isRepository(path) {
		return path, nil
	}
	main, _ := store.ReadFile(store.Join(path, "refs", "main"), 1<<10)
	for _, snapshot := range snapshots {
		if len(snapshots) == 1 || snapshot.Name() == strings.TrimSpace(string(main)) {
			return store.Join(folder, snapshot.Name()), nil
		}
	}
	return "", fmt.Errorf("%s has %d snapshots, and none is of the main branch; name one, such as %s", path, len(snapshots), store.Join(folder, snapshots[0].Name()))
}

// isRepository tells a directory of the cache, whatever it has been renamed to, from a checkpoint
// in which a trainer keeps a folder of snapshots.
func isRepository(path string) bool {
	has := func(name string) bool {
		_, err := store.Stat(store.Join(path, name))
		return err == nil
	}
	return !has(configFile) && (strings.HasPrefix(filepath.Base(path), "models--") || has("refs") || has("blobs"))
}
